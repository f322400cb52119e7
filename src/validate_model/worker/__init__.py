"""A program of its own, which any Python from 3.10 on can run beside its one runtime.

It imports nothing of the package around it, which in turn imports ``protocol`` alone.
"""
