"""The runtimes: their profiles, their environments, and the client of the worker."""
