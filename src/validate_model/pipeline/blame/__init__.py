"""Find what has to change, by running the check again with one thing changed."""
