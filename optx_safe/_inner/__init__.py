"""Running anyone's transformation inside one of ours, and finding out what it does."""
