"""Learners that never act: they learn from trajectories that a script, a strategy or another agent made."""
