"""Shrink a model to a tiny copy (its twin), and find where it differs from transformers."""
