"""What the algorithms build their networks from: the policy and its layers, value heads and GPU kernels."""
