"""Predict a runtime that cannot run on this machine, by applying its profile to a repo."""
