"""Public functions that read a state."""
