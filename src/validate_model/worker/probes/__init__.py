"""Probes: each runs one test on a backend, and returns its observations."""
