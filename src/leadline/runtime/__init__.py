"""The machine: devices, threads, files, GPU kernels, errors and progress. It knows nothing of runs or markets."""
