"""From a failed load to its cause, and whether an edit may be written."""
