"""Shrinking a model, comparing two traces of it, and placing a divergence."""
