"""Readers of a model's graph on Metal: its kernels' faults, and its speed."""
