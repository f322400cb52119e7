"""Helpers for finding what is to blame for a failure, and where two releases differ."""
