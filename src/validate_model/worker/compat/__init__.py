"""Patches of library internals, and code that handles differences between library releases."""
