"""Compiled recursions over time. Arrays in and out; no Pyro."""
