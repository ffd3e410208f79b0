"""Compiles the CUDA C++ kernels that `native/cuda_kernels.py` declares, caches them on disk, and launches them."""
