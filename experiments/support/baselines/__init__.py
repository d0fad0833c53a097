"""The methods that the two papers compare with, written from their outlines."""
