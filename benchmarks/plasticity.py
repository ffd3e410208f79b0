"""Plasticity beside a minimal NumPy loop: one trial on the CPU, and 256 in one launch on the CPU and any GPU."""

import argparse
import statistics
import time
import tracemalloc

import numpy as np
from table import record

from leadline.plasticity import COMPARTMENTS, prepare_events, run, run_many

NEURONS, CELLS, SYNAPSES, TICKS, SPIKES_PER_CELL, TRIALS = 166_700, 4096, 60_000, 20_000, 5, 256
COMMANDS = [4_000, 9_000, 14_000, 19_000]


def spikes(random, kc, ticks=TICKS):
    """Returns the ticks and neurons of the KCs' spikes, and of as many again from other neurons."""
    count = SPIKES_PER_CELL * CELLS
    neurons = np.append(random.choice(kc, count), random.integers(0, NEURONS, count))
    return np.int32(np.divmod(np.unique(random.integers(0, ticks, 2 * count) * NEURONS + neurons), NEURONS))


def numpy_loop(spiking, sources, learns, before, base):
    """Runs the rule on inputs laid out beforehand, with no checks. A spike sets a trace to 1, which saves the cap."""
    trace, decay, snapshots = np.zeros(CELLS, np.float32), np.float32(0.9999), []
    for tick, cells in enumerate(spiking):
        np.multiply(trace, decay, out=trace)
        if cells is not None:
            trace[cells] = 1
        if tick in COMMANDS:
            snapshots.append(trace.copy())
    return np.maximum(before + np.where(learns, np.float32(-0.05) * snapshots[-1][sources], 0), np.float32(-0.9) * base)


def timed(work, phases_of=lambda result: {}):
    """Returns the median milliseconds over nine calls, in all and by phase, and the last result."""
    rows = []
    for _ in range(11):  # the first two build the kernels and pin the memory
        started = time.perf_counter()
        result = work()
        whole, phases = time.perf_counter() - started, phases_of(result)
        rows.append({"all": whole, "without input_checks": whole - phases.get("input_checks", 0), **phases})
    return {name: 1e3 * statistics.median(row[name] for row in rows[2:]) for name in rows[0]}, result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    device, random = parser.parse_args().device, np.random.default_rng(0)
    kc = np.sort(random.choice(NEURONS, CELLS, replace=False)).astype(np.int32)
    sources, labels = random.choice(kc, SYNAPSES), random.choice(COMPARTMENTS, SYNAPSES)
    base = random.uniform(0.1, 2, SYNAPSES).astype(np.float32)
    befores = -base * random.uniform(0.01, 0.8, (TRIALS, SYNAPSES)).astype(np.float32)

    def whole_trial(step, neuron, ticks=TICKS):
        return run(prepare_events(step, neuron, kc, ticks, COMMANDS), sources, labels, "a1", befores[0], base)

    step, neuron = spikes(random, kc)
    is_kc = np.isin(neuron, kc)
    by_tick = np.split(np.searchsorted(kc, neuron[is_kc]), np.searchsorted(step[is_kc], np.arange(1, TICKS)))
    laid_out = [cells if len(cells) else None for cells in by_tick], np.searchsorted(kc, sources), labels == "a1"
    numpy_ms, expected = timed(lambda: numpy_loop(*laid_out, befores[0], base))
    native_ms, result = timed(lambda: whole_trial(step, neuron), lambda result: result.timing)
    assert result.delta_after.tobytes() == expected.tobytes()
    print(f"one trial, NumPy loop: {numpy_ms['all']:.1f} ms")
    total, kernels = native_ms["all"], native_ms["kernels"]
    print(f"one trial, native, with preparing and checks: {total:.2f} ms, of which kernels {kernels:.2f}")
    record("plasticity", native_ms["all"])
    record("plasticity", numpy_ms["all"], "NumPy")

    for ticks in TICKS, 100 * TICKS:
        events = spikes(random, kc, ticks)
        tracemalloc.start()
        whole_trial(*events, ticks)
        print(f"peak memory at {ticks:,} ticks: {tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB")
        tracemalloc.stop()

    prepared = [prepare_events(*spikes(random, kc), kc, TICKS, COMMANDS) for _ in range(TRIALS)]
    outputs = set()
    for backend in dict.fromkeys(("cpu", device)):
        times, results = timed(
            lambda backend=backend: run_many(prepared, sources, labels, "a1", befores, base, device=backend),
            lambda results: results[0].timing,
        )
        outputs.add(b"".join(each.delta_after.tobytes() + each.snapshots.tobytes() for each in results))
        del times["preparation"]  # done beforehand
        print(f"{TRIALS} trials, {backend}, ms:", ", ".join(f"{name} {ms:.1f}" for name, ms in times.items()))
    assert len(outputs) == 1


if __name__ == "__main__":
    main()
