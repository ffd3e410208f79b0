"""Neural network layers. Each recurrence has a folder with its public function, its reference and its Triton kernels.

Shapes use `batch`, `seq_len` (events) and `d_model`. Triton is imported only when a kernel is first needed.
"""
