"""Results in, string out, one file per format."""
