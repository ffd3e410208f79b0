"""What forecasters and agents train with: the loop, the optimiser, graph capture, checkpoints and telemetry."""
