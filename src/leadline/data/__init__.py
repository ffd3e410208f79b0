"""From vendor files to a `Market`, and from a `Market` to features, labels and splits."""
