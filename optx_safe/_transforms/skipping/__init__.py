"""The wrappers that may drop a step."""
