"""The whole training step (sample, forward, backward, AdamW) beside plain PyTorch, on synthetic data.

python benchmarks/train_step.py [--lanes 1024] [--window 256] [--device cuda] [--profile]
python benchmarks/train_step.py --rivals    # each model's step, in place of the default's variants
"""

import argparse
import copy
import statistics
import time
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import torch

from leadline.data.synthetic import synthetic_market
from leadline.forecast.config import ControllerConfig, ForecastConfig, ModelConfig
from leadline.forecast.dataset import prepare
from leadline.forecast.model import Model
from leadline.forecast.networks import TRUNKS, input_set
from leadline.forecast.plan import Plan, step_bytes_per_event
from leadline.forecast.step import TrainStep
from leadline.nn import layers
from leadline.nn.cfc.reference import cfc_scan
from leadline.nn.scan.reference import gated_scan
from leadline.runtime.capture import capture
from leadline.runtime.device import choose_device, matmul_precision, seeded

CONTROLLERS = ControllerConfig(uncertainty=True, balance=True, smoothness=True, routing=True, route_at=1)
# Name: (plain loops, in a graph, TF32)
VARIANTS = {
    "Leadline": (False, True, True),
    "Leadline, float32": (False, True, False),
    "Leadline, no graph": (False, False, True),
    "Leadline, data in shards": (False, True, True),
    "Leadline, all controllers": (False, True, True),
    "PyTorch loops": (True, False, True),
    "PyTorch loops in a graph": (True, True, True),
}


def seconds_a_step(step, wait, seconds=0.3):
    """The median over seven rounds of about so many seconds each, after warming up."""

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
    data = prepare(market, config, input_set("book", config.model))
    with seeded(0, torch.device("cpu")):
        model = Model([config.model], "book", data.spans)
    model.fit_start(data)
    return model, data


def measure(name, model, data, plan, config, device, *, graph=True, profile=False):
    """Print the step's speed, and return it in events a second."""
    on_gpu, events = device.type == "cuda", plan.lanes * plan.window
    step = TrainStep(copy.deepcopy(model).to(device), data, plan, config)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved() if on_gpu else 0
    run = capture(step, step.state().values()) if graph else step
    with step.lanes.feeding(run) as fed:
        seconds = seconds_a_step(fed, torch.cuda.synchronize if on_gpu else lambda: None)
    assert step.optimizer.updates > 0 and step.optimizer.skipped == 0
    print(f"{name:26} {seconds * 1e3:8.2f} ms {events / seconds / 1e6:8.3f} M events/s", flush=True)
    if on_gpu and name in ("Leadline", *TRUNKS):
        used, planned = torch.cuda.memory_reserved() - before, step_bytes_per_event(model.networks[0])
        print(f"  memory: {used / events:,.0f} bytes an event, {planned:,} planned")
        if profile:
            print_profile(run)
    return events / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lanes", type=int, default=1024)
    parser.add_argument("--window", type=int, default=256)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rivals", nargs="?", const=",".join(TRUNKS), metavar="NAME,...")
    parser.add_argument("--profile", action="store_true", help="list the step's longest GPU kernels")
    args = parser.parse_args()

    device, market = choose_device(args.device), synthetic_market(2_000_000)  # far larger than the GPU's cache
    plan = Plan(args.lanes, args.window, steps=10_000, validate_every=10_000)
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"{hardware}, torch {torch.__version__}, {args.lanes} x {args.window}, synthetic data")
    if args.rivals:
        for name in args.rivals.split(","):
            config = ForecastConfig(model=ModelConfig(name=name))
            with matmul_precision(tf32=True):
                measure(name, *fitted_model(market, config), plan, config, device, profile=args.profile)
        return

    (model, data), rates = fitted_model(market, ForecastConfig()), {}
    for name, (plain, graph, tf32) in VARIANTS.items():
        if device.type != "cuda" and name not in ("Leadline", "PyTorch loops"):
            continue
        loops = mock.patch.multiple(layers, gated_scan=gated_scan, cfc_scan=cfc_scan) if plain else nullcontext()
        own_plan = replace(plan, shard_steps=12) if "shards" in name else plan
        config = ForecastConfig(controllers=CONTROLLERS) if "controllers" in name else ForecastConfig()
        with loops, seeded(0, device), matmul_precision(tf32=tf32):
            rates[name] = measure(name, model, data, own_plan, config, device, graph=graph, profile=args.profile)
    print(f"Leadline runs at {rates['Leadline'] / rates['PyTorch loops']:.1f} times the rate of PyTorch loops.")


if __name__ == "__main__":
    main()
