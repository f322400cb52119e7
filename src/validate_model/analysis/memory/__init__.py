"""How much memory a model takes, and what each Mac allows."""
