"""Errors, dtypes, pytrees and arguments."""
