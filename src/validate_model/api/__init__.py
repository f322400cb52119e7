"""The functions that every front end calls."""
