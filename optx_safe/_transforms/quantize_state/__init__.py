"""Optimizer state in 8 or 16 bits."""
