"""The CUDA C++ kernels: their recipes, building them with NVRTC, the verified cache, and launching."""
