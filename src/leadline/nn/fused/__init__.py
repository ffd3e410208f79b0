"""The default network's layers as fused Triton kernels. The modules in `nn` are their reference.

Activations that only feed matmuls pass between kernels in the operands' dtype: bf16 in training, and float32 in long
forecasts. Sums, decays, recurrent states and logits are float32. A weight's gradient is summed by a fixed set of
programs, and then over those, so it never depends on timing. No gradient flows into an initial state.
"""

MAX_WIDTH = 128  # a layer's matrix, and its gradient, stay on the chip
MAX_STATES = 16  # of a state-space layer
MAX_OUTPUTS = 32  # of all heads together
