"""Functions that differentiate a loss."""
