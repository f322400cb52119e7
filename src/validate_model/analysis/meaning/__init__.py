"""What the config means, compared with what the runtime built from it."""
