"""Gathering gradients over several calls."""
