"""Experience replay: the buffers that hold transitions, beside their GPU kernels."""
