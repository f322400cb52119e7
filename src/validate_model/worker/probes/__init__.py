"""Each probe tries one thing on a backend, and returns what it saw."""
