"""The controllers of `adaptive`. Each is a component that tunes some hyperparameter from the telemetry."""
