"""The stages, and the run that takes a target through them."""
