"""Summaries, plots, the HTML report, progress output and TensorBoard logs."""
