"""``make history``: every architecture on every supported release of mlx-lm and mlx-vlm."""
