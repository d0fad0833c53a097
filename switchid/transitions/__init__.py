"""Models of the mode sequence."""
