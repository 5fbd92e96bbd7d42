"""The checks, and their wording."""
