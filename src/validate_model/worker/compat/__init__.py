"""Every patch of a library's internals, and every difference between its releases."""
