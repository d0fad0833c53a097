"""The ``switchid`` command."""
