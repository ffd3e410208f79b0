"""The live call beside the model's own PyTorch step, on one core, and the batched call. On synthetic events.

    python benchmarks/live.py [--models ssm-cfc,gru] [--device cuda] [--instruments 1,1024]

Weights are random, which does not change the work. The live call is timed from Python, features included. The
PyTorch step gets its features ready made, as does ONNX Runtime if it is installed. They take turns, so that a busy
moment slows all of them alike.
"""

import argparse
import importlib.util
import time
from collections import defaultdict
from unittest import mock

import numpy as np
import torch
from table import record

from leadline.data.synthetic import synthetic_market
from leadline.features.sets import trade_volumes
from leadline.forecast.builtin_predictors import NetworkSum
from leadline.forecast.config import ForecastConfig, ModelConfig
from leadline.forecast.dataset import prepare
from leadline.forecast.forecaster import Forecaster
from leadline.forecast.models import TRUNKS, input_set
from leadline.forecast.outputs import ExpectedMoveFit
from leadline.forecast.predictor import ForecastModel
from leadline.forecast.provenance import Provenance
from leadline.forecast.run import ForecastRun
from leadline.native import _core
from leadline.nn import layers
from leadline.nn.cfc.reference import cfc_scan
from leadline.nn.scan.reference import gated_scan
from leadline.runtime.device import choose_device

ROUNDS, EVENTS, SLOW_EVENTS, BATCH_STEPS = 20, 20_000, 300, 200


def build(name, market):
    """Returns a model with the five default horizons, its forecaster, and its inputs."""
    config = ForecastConfig(model=ModelConfig(name=name))
    data = prepare(market, config, input_set("book", config.model))
    model = ForecastModel(NetworkSum([config.model], "book", data.spans), data.spans)
    for module in model.baselines, *model.predictor.networks:
        module.scaler.fit(data)
    provenance = Provenance.of(market, data.split, data.tick_nanos)
    ones = dict.fromkeys(map(str, data.spans), 1.0)
    model.expected_move = ExpectedMoveFit(ones, ones, ones)
    forecaster = Forecaster(ForecastRun(model, config, provenance, {}, {}))
    return model, forecaster, data.features[:SLOW_EVENTS].copy()


def columns(market, events):
    """Returns the arguments of `step`, each with the events first."""
    books = market.values[:events] * [[market.tick_size], [1], [market.tick_size], [1]]
    return market.ts[:events], *books.transpose(1, 0, 2), *trade_volumes(market, slice(0, events)).T


def after_warm_up(times):
    return times[len(times) // 10 :]


def median_and_tail(nanoseconds):
    return np.percentile(nanoseconds, [50, 99]) / 1e3


def time_live(live, updates):
    out, times, clock = np.zeros(len(live.horizons), np.float32), [], time.perf_counter_ns
    for ts, bid_px, bid_sz, ask_px, ask_sz, bought, sold, count in zip(*updates, strict=True):
        start = clock()
        live.step(ts, bid_px, bid_sz, ask_px, ask_sz, bought, sold, count, out=out)
        times.append(clock() - start)
        assert live.status in ("first", "new")
    return after_warm_up(times)


@torch.inference_mode()
def time_pytorch(model, features):
    state, reset, times = model.predictor.initial_state(1), torch.zeros(1, 1, dtype=torch.bool), []
    for inputs in torch.tensor(features)[:, None, None]:
        start = time.perf_counter_ns()
        logits, state = model(inputs, reset, state)
        logits.sigmoid()
        times.append(time.perf_counter_ns() - start)
    return after_warm_up(times)


def onnx_step(model):
    """Returns a function from one event's features to its forecasts, which runs in ONNX Runtime on one thread."""
    import onnxruntime

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, inputs, *state):
            logits, state = self.model(inputs, torch.zeros(1, 1, dtype=torch.bool), state)
            return logits.sigmoid(), *state

    example = torch.zeros(1, 1, len(model.predictor.feature_set)), *model.predictor.initial_state(1)
    with mock.patch.multiple(layers, gated_scan=gated_scan, cfc_scan=cfc_scan):
        exported = torch.onnx.export(Step().eval(), example, dynamo=True, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString(), options)
    names, state = [node.name for node in session.get_inputs()], [part.numpy() for part in example[1:]]

    def step(inputs):
        probabilities, *state[:] = session.run(None, dict(zip(names, (inputs, *state), strict=True)))
        return probabilities

    np.testing.assert_allclose(
        step(example[0].numpy() + 1), Step()(example[0] + 1, *example[1:])[0].detach(), atol=1e-5
    )
    return step


def time_onnx(step, features):
    times = []
    for inputs in features[:, None, None]:
        start = time.perf_counter_ns()
        step(inputs)
        times.append(time.perf_counter_ns() - start)
    return after_warm_up(times)


def time_batch(batch, updates, instruments, wait):
    times = []
    for step in range(BATCH_STEPS):  # each instrument runs one event ahead of the one before it
        arguments = [column[step : step + instruments] for column in updates]
        start = time.perf_counter_ns()
        batch.step(*arguments)
        wait()
        times.append(time.perf_counter_ns() - start)
    assert set(batch.status) == {"new"}
    return median_and_tail(after_warm_up(times))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", default=",".join([*TRUNKS, "logistic"]))
    parser.add_argument("--device", default="auto", help="for the batched call")
    parser.add_argument("--instruments", default="1,64,1024,16384")
    args = parser.parse_args()

    torch.set_num_threads(1)
    market, device = synthetic_market(1_000_000), choose_device(args.device)
    updates, names = columns(market, len(market)), args.models.split(",")
    print(f"One core, {_core.instruction_set()}, synthetic events. Times are in µs.")
    print("model     parameters    median      99th   PyTorch   ratio")
    built, live_times, plain_times = {name: build(name, market) for name in names}, defaultdict(list), defaultdict(list)
    peer, onnx_times = importlib.util.find_spec("onnxruntime") and onnx_step(built[names[0]][0]), []
    for _ in range(ROUNDS):
        onnx_times += time_onnx(peer, built[names[0]][2]) if peer else []
        for name, (model, forecaster, features) in built.items():
            events = EVENTS if model.streams_natively else SLOW_EVENTS
            live_times[name] += time_live(forecaster.stream(), [column[:events] for column in updates])
            plain_times[name] += time_pytorch(model, features)
    for name, (model, _, _) in built.items():
        (median, tail), plain = median_and_tail(live_times[name]), median_and_tail(plain_times[name])[0]
        size = sum(weight.numel() for weight in model.parameters())
        print(f"{name:9} {size:10,} {median:9.1f} {tail:9.1f} {plain:9.1f} {plain / median:7.1f}", flush=True)
    for who, times in (
        ("Leadline", live_times[names[0]]),
        ("PyTorch", plain_times[names[0]]),
        ("ONNX Runtime", onnx_times),
    ):
        if times:
            record("live", median := median_and_tail(times)[0], who)
            print(f"{names[0]} in {who}: {median:.1f}")

    model, forecaster, _ = built[names[0]]
    model.to(device)
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    print(f"\nBatched {names[0]} on {device.type}, until the result is ready\ninstruments    median      99th")
    for count in map(int, args.instruments.split(",")):
        median, tail = time_batch(forecaster.stream_batch(count), updates, count, wait)
        print(f"{count:11,} {median:9.1f} {tail:9.1f}", flush=True)


if __name__ == "__main__":
    main()
