"""Traced functions as lists of operations, which can be read, taken apart and run."""
