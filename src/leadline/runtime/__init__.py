"""What every learner shares: the device, the captured step, the optimiser, settings and run folders."""
