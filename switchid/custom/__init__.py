"""Switched models that users write in Pyro syntax."""
