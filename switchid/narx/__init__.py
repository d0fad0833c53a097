"""Switched polynomial NARX models: the model, its structure search and EM."""
