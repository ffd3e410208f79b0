"""The stages that a model gives a live stream: native chains, or parts that stay in PyTorch."""
