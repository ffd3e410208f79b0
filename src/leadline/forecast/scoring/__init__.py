"""Scores of forecasts beside those of the baselines, their uncertainty, and the verdict."""
