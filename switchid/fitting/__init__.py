"""The estimation machinery that all model families share."""
