"""Walk-forward validation: folds, the job that trains and trades one, and the verdict."""
