"""Arithmetic on one leaf, and its place on devices. Every compiler trick lives here."""
