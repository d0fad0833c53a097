"""Validation, datasets, result types, serialization and threading, shared by all other layers."""
