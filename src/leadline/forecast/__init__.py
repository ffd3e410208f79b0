"""The price forecaster. `job.py` trains a `Predictor`, and a `Forecaster` predicts, scores and streams with it."""
