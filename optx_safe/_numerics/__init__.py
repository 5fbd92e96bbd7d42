"""Arithmetic that transformations share, and where arrays live on a mesh."""
