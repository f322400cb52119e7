"""The worker: a separate program that runs one runtime, on any Python from 3.10 on.

The worker imports nothing else from validate_model. The parent process imports only the worker's
``protocol`` package.
"""
