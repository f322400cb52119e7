"""The child process: the only code that imports MLX, mlx-lm, mlx-vlm or transformers."""
