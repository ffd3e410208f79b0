"""The whole training step (sample, forward, backward, AdamW) beside plain PyTorch, on synthetic data.

python benchmarks/train_step.py [--lanes 1024] [--window 256] [--device cuda] [--profile]
python benchmarks/train_step.py --rivals    # each model's step, in place of the default's variants
"""

import argparse
import copy
import statistics
import time
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
from table import record

from leadline import Market
from leadline.data.synthetic import synthetic_market
from leadline.features.extra import fit_columns, without_levels
from leadline.forecast.baselines import Baselines
from leadline.forecast.config import ControllerConfig, ForecastConfig, ModelConfig
from leadline.forecast.dataset import prepare
from leadline.forecast.models import TRUNKS, Network, input_set
from leadline.forecast.training.batches import TrainingPlan, step_bytes_per_event
from leadline.forecast.training.trainer import TrainStep
from leadline.nn import layers
from leadline.nn.cfc.reference import cfc_scan
from leadline.nn.scan.reference import gated_scan
from leadline.runtime.device import choose_device, matmul_precision, seeded
from leadline.training.capture import capture

CONTROLLERS = ControllerConfig(uncertainty=True, balance=True, smoothness=True, routing=True, route_at=1)
# Name: (in a graph, precision)
VARIANTS = {
    "Leadline": (True, "bf16"),
    "Leadline, TF32": (True, "tf32"),
    "Leadline, float32": (True, "float32"),
    "Leadline, no graph": (False, "bf16"),
    "Leadline, data in shards": (True, "bf16"),
    "Leadline, all controllers": (True, "bf16"),
    "PyTorch loops": (False, "tf32"),
    "PyTorch loops in a graph": (True, "tf32"),
    "torch.compile in a graph": (True, "tf32"),
}


def layers_for(name):
    """The compiler takes too long over a loop of 256 steps, so it gets our recurrences, and bf16 for the rest."""
    if name.startswith("PyTorch"):
        return mock.patch.multiple(layers, gated_scan=gated_scan, cfc_scan=cfc_scan)
    stack = ExitStack()
    if name.startswith("torch.compile"):

        def opaque(scan):
            return torch.compiler.disable(
                lambda *inputs: scan(*(x.float() if x.is_floating_point() else x for x in inputs))
            )

        @torch.compile
        def plain(network, x, reset, state):
            hidden, state = network.trunk(x, reset, state)
            return network.heads(hidden).float(), state

        def forward(network, x, reset, state, options):
            with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):
                return plain(network, network.scaler(x), reset, state)

        stack.enter_context(
            mock.patch.multiple(layers, gated_scan=opaque(layers.gated_scan), cfc_scan=opaque(layers.cfc_scan))
        )
        stack.enter_context(mock.patch.object(Network, "forward", forward))
    return stack


def cudnn_gru(plan, device):
    """Times two layers of the same width under a linear head, in bf16, on one resident batch and with no resets."""
    gru, head = torch.nn.GRU(46, 128, 2, batch_first=True).to(device), torch.nn.Linear(128, 16).to(device)
    optimizer = torch.optim.AdamW([*gru.parameters(), *head.parameters()], fused=True)
    x, y = (torch.rand(plan.lanes, plan.window, width, device=device) for width in (46, 16))

    def step():
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            logits = head(gru(x)[0])
        torch.nn.functional.binary_cross_entropy_with_logits(logits.float(), y).backward()
        optimizer.step()

    show("cuDNN GRU", seconds_per_step(step, torch.get_device_module(device).synchronize), plan)


def show(name, seconds, plan):
    rate = plan.lanes * plan.window / seconds / 1e6
    print(f"{name:26} {seconds * 1e3:8.2f} ms {rate:8.3f} M events/s", flush=True)
    if name in ("Leadline", "PyTorch loops", "torch.compile in a graph", "cuDNN GRU", "deeplob", "tlob"):
        record("train", rate, name)


def seconds_per_step(step, wait, seconds=0.3):
    """Returns the median over seven rounds of about so many seconds each, after warming up."""

    def timed(repeats):
        wait()
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        wait()
        return (time.perf_counter() - start) / repeats

    timed(2)
    repeats = max(int(seconds / timed(1)), 1)
    return statistics.median(timed(repeats) for _ in range(7))


def print_profile(step):
    with torch.profiler.profile() as profile:
        step()
        torch.cuda.synchronize()
    kernels = [row for row in profile.key_averages() if row.device_type == torch.autograd.DeviceType.CUDA]
    for row in sorted(kernels, key=lambda row: -row.device_time_total)[:32]:
        print(f"  {row.device_time_total:7.0f} µs {row.count:4}  {row.key.replace('at::native::', '')[:130]}")


def fitted_model(market, config):
    extra = fit_columns(market, slice(0, len(market) // 2))
    data = prepare(market, config, input_set("book", config.model, extra=extra))
    with seeded(0, torch.device("cpu")):
        network = Network(config.model, "book", data.spans, extra)
    baselines = Baselines(without_levels(data.feature_set), len(data.spans))
    baselines.fit(data)
    network.scaler.fit(data)
    return network, baselines, data


def measure(name, network, baselines, data, plan, config, device, *, graph=True, profile=False):
    on_gpu, events = device.type == "cuda", plan.lanes * plan.window
    step = TrainStep(copy.deepcopy(network).to(device), copy.deepcopy(baselines).to(device), data, plan, config)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved() if on_gpu else 0
    run = capture(step, step.state().values()) if graph else step
    with step.sampler.feeding(run) as fed:
        seconds = seconds_per_step(fed, torch.cuda.synchronize if on_gpu else lambda: None)
    assert step.optimizer.updates > 0 and step.optimizer.skipped == 0
    show(name, seconds, plan)
    if on_gpu and name in ("Leadline", *TRUNKS):
        used, planned = torch.cuda.memory_reserved() - before, step_bytes_per_event(network)
        print(f"  memory: {used / events:,.0f} bytes per event, {planned:,} planned")
    if on_gpu and profile and (name in ("Leadline", *TRUNKS) or name.startswith("extra")):
        print_profile(run)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lanes", type=int, default=1024)
    parser.add_argument("--window", type=int, default=256)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rivals", nargs="?", const=",".join(TRUNKS), metavar="NAME,...")
    parser.add_argument("--extra", type=int, metavar="N", help="time the step with so many extra features")
    parser.add_argument("--only", default="", help="the variants whose names start so")
    parser.add_argument("--profile", action="store_true", help="list the step's longest GPU kernels")
    args = parser.parse_args()

    device, market = choose_device(args.device), synthetic_market(2_000_000)  # far larger than the GPU's cache
    plan = TrainingPlan(args.lanes, args.window, steps=10_000, validate_every=10_000)
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"{hardware}, torch {torch.__version__}, {args.lanes} x {args.window}, synthetic data")
    if args.extra:
        noise = np.random.default_rng(0).normal(size=(args.extra, len(market)))
        columns = {f"own_{index}": column for index, column in enumerate(noise)}
        for name, signed in ("none", None), ("declared", list(columns)), ("undeclared", ()):
            extended = market if signed is None else Market.of(market).with_features(columns, signed=signed)
            with matmul_precision(tf32=True):
                model = fitted_model(extended, config := ForecastConfig())
                measure(f"extra features: {name}", *model, plan, config, device, profile=args.profile)
        return
    if args.rivals:
        for name in args.rivals.split(","):
            config = ForecastConfig(model=ModelConfig(name=name))
            with matmul_precision(tf32=True):
                measure(name, *fitted_model(market, config), plan, config, device, profile=args.profile)
        return

    network, baselines, data = fitted_model(market, ForecastConfig())
    for name, (graph, precision) in VARIANTS.items():
        if not name.startswith(args.only) or (
            device.type != "cuda" and name not in ("Leadline", "PyTorch loops", args.only)
        ):
            continue
        variant_plan = replace(plan, shard_steps=12) if "shards" in name else plan
        controllers = CONTROLLERS if "controllers" in name else ControllerConfig()
        config = ForecastConfig(controllers=controllers, train={"precision": precision})
        with layers_for(name), seeded(0, device), matmul_precision(tf32=precision != "float32"):
            measure(name, network, baselines, data, variant_plan, config, device, graph=graph, profile=args.profile)
    if "cuDNN GRU".startswith(args.only):
        cudnn_gru(plan, device)


if __name__ == "__main__":
    main()
