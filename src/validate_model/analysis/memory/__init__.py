"""Predict a model's memory use, and compare it with each Mac's limit."""
