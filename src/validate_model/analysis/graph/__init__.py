"""Analyse a model's Metal compute graph for known kernel bugs and for speed."""
