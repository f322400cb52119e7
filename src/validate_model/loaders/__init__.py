"""All input, and all contact with MLX."""
