"""The stages of a check, and the code that runs them on a target."""
