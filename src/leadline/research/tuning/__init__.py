"""Hyperparameter studies: the search space, the samplers, and their storage."""
