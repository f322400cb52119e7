"""Pure functions from evidence to findings, one file per subject."""
