"""Each stage takes the evidence so far, and yields more."""
