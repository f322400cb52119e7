"""Turn a worker's raw facts into evidence, by searching, comparing and predicting.

Findings are not made here, but by the `rules` package.
"""
