"""The public functions. Only those that need PyTorch import it, when they run, so reading never does."""
