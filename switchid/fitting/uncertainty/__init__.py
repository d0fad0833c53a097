"""Estimation of what a fitted model's forecasts must allow for, besides its noise and its modes."""
