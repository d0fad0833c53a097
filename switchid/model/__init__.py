"""Models in the user's units, all with the same methods."""
