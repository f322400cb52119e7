"""Maintenance scripts: none is needed to install or run the package."""
