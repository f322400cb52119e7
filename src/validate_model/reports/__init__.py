"""Render results as text, with one module per report format."""
