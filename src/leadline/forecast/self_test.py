"""A quick test that a GPU runs the default model's fused training kernels, and that they agree with its layers."""

import torch

from leadline.forecast.config import ModelConfig
from leadline.forecast.models import Network
from leadline.nn.layers import ForwardOptions
from leadline.runtime.device import seeded

_MAX_ERROR = 0.1  # bf16 gives about a tenth of this, and a wrong kernel about 1


def fused_problem(device: torch.device) -> str | None:
    """Returns what is wrong with a forward and a backward pass in bf16, or None if they work."""
    try:
        with seeded(0, device):
            network = Network(ModelConfig(), "book", {30: 30, 100: 100}).to(device)
            inputs = torch.randn(16, 64, len(network.input_signs), device=device)
        results = []
        for dtype in None, torch.bfloat16:
            outputs, _ = network(
                inputs, inputs[..., 0] > 2, network.initial_state(16), ForwardOptions(fused_dtype=dtype)
            )
            gradients = torch.autograd.grad(outputs.square().sum(), list(network.trunk.parameters()))
            results.append((outputs, torch.cat([gradient.flatten() for gradient in gradients])))
        agrees = all((fused - plain).norm() <= _MAX_ERROR * plain.norm() for plain, fused in zip(*results, strict=True))
    except Exception as error:  # whatever a driver or a compiler raises is the problem to report
        return f"{type(error).__name__}: {error}"
    return None if agrees else "the fused training kernels gave wrong results"
