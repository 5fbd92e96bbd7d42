"""One file for each public transformation."""
