"""What the algorithms build their networks from: the policy interface, layers, value heads and GPU kernels."""
