"""Accuracy and speed, measured against the real runtimes and beside the peers."""
