"""The modules that the experiment scripts import."""
