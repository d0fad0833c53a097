"""Filtering, smoothing and sampling at fixed parameters, on arrays and without Pyro."""
