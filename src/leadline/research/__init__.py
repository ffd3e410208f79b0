"""Whether an edge is real: walk-forward validation and tuning, their workers, and the model registry."""
