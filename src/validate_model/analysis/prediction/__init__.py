"""A runtime that cannot run here, predicted by applying its profile to a repo."""
