"""Running anyone's transformation inside one of ours."""
