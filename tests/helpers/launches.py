"""Compile every Triton kernel as the product launches it, with no GPU: python tests/helpers/launches.py 90

It prints a line for each: its name, the bytes of shared memory, and how many forbidden instructions it has. Those are
atomics, which make sums depend on timing, and Hopper's wgmma, for which see `nn/tiles.py`.
"""

import sys
from contextlib import contextmanager
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from leadline.agents.env.vector import Transition
from leadline.agents.experience import kernels as replay
from leadline.agents.networks import kernels as agents
from leadline.features.sets import BOOK
from leadline.forecast import kernels as forecast
from leadline.forecast.config import ModelConfig
from leadline.forecast.models import Network
from leadline.nn.cfc import kernels as cfc
from leadline.nn.layer_norm import layer_norm
from leadline.nn.layers import ForwardOptions
from leadline.nn.scan import kernels as scan
from leadline.runtime.device import matmul_precision
from leadline.training.optimizer import AdamW, ParamGroup


@contextmanager
def compiling(architecture, show):
    """Within this a launch only compiles, and `show` gets the kernel's name and the result."""
    target, run = GPUTarget("cuda", architecture, 32), triton.JITFunction.run

    def compile_only(kernel, *arguments, **options):
        show(f"{kernel.fn.__module__}.{kernel.fn.__name__}", run(kernel, *arguments, **options | {"warmup": True}))

    driver = mock.Mock(get_current_target=lambda: target, get_current_device=lambda: 0)
    triton.runtime.driver.set_active(driver)
    with mock.patch.object(triton.JITFunction, "run", compile_only):
        yield


def fused_network(horizons=5, **sizes):
    network = Network(ModelConfig(**sizes), "book", dict(enumerate(range(1, horizons + 1))))
    x, reset = torch.zeros(16, 16, len(BOOK)), torch.zeros(16, 16, dtype=torch.bool)
    network(x, reset, network.initial_state(16), ForwardOptions(fused_dtype=torch.bfloat16))[0].sum().backward()
    with torch.no_grad():
        network(x, reset, network.initial_state(16), ForwardOptions(fused_dtype=torch.float32))


def other_kernels():
    floats, flags, labels = torch.zeros(16, 16, 40), torch.zeros(16, 16).bool(), torch.zeros(16, 16, 5).char()
    for width in 1, 128:
        x = torch.zeros(2, 3, width)
        scan.forward(x, x, flags, x, x)
        scan.backward(x, x, flags, *[x] * 6)
    for width in 128, 300:
        x = torch.zeros(2, 3, width)
        for tf32 in False, True:
            with matmul_precision(tf32=tf32):
                cfc.forward(x.shape, x, x, x, flags, *[x] * 4)
                cfc.backward(x.shape, x, x, flags, *[x] * 6)
    layer_norm(torch.nn.LayerNorm(40), floats)
    agents.column_sums(floats[0])
    agents.gumbel_argmax(floats, floats)
    actions = torch.zeros(16, 4, dtype=torch.int64)
    agents.epsilon_greedy(actions, actions[0], floats[0, 0], actions, floats[0, 0], floats[0, 0])
    forecast.gathered([floats[0], flags[0], labels[0]], flags.long(), flags, floats[0, 0])
    forecast.scaled(floats, 0, floats[0, 0], floats[0, 0], 8.0)
    forecast.tree_logits(floats[0], torch.zeros(3, 64).int(), torch.zeros(3, 128), torch.zeros(3).int())
    forecast.loss_sums(torch.zeros(16, 16, 5, 2), labels)
    optimizer = AdamW([ParamGroup([torch.nn.Parameter(floats)], 1)], steps=9, warm_up_steps=2)
    optimizer.fused_step(floats.flatten(), torch.zeros(()))
    outputs, column = torch.zeros(16, 4, 4, 51), floats[0, :, 0]
    replay.sample_prioritized(torch.zeros(512, 512), floats[:2], column[0])
    agents.expected_value(outputs, outputs[0, 0])
    agents.kl_divergence(outputs[:, 0], agents.td_target(outputs[:, 0], column, column, outputs[0, 0], 0.4))
    step = Transition(column, column, column, floats[0], column)
    replay.add_n_step(torch.zeros(2, 16, 88), floats, floats[0], labels[0].long(), step, 0.8)


def show(name, built):
    print(name, built.metadata.shared, sum(map(built.asm["ptx"].count, ("atom.", "wgmma."))))


if __name__ == "__main__":
    with compiling(int(sys.argv[1]), show):
        fused_network(pool=True)
        other_kernels()
