"""How a state describes itself, and how to find one's way through any state."""
