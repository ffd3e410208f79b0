"""The public functions. Each imports what it needs when it runs, so reading never imports PyTorch."""
