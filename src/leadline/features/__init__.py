"""From a `Market` to what a model learns from: features, labels and splits."""
