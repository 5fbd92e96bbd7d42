"""What transformations are built from."""
