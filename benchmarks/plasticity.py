"""Plasticity beside a lean NumPy loop: one trial on the CPU, and 256 in one launch on the CPU and any GPU."""

import argparse
import statistics
import time
import tracemalloc

import numpy as np
from table import record

from leadline.plasticity import COMPARTMENTS, prepare_events, run, run_many

NEURONS, CELLS, SYNAPSES, TICKS, SPIKES_A_CELL, TRIALS = 166_700, 4096, 60_000, 20_000, 5, 256
COMMANDS = [4_000, 9_000, 14_000, 19_000]


def spikes(random, kc, ticks=TICKS):
    """And as many again of other neurons."""
    count = SPIKES_A_CELL * CELLS
    neurons = np.append(random.choice(kc, count), random.integers(0, NEURONS, count))
    return np.int32(np.divmod(np.unique(random.integers(0, ticks, 2 * count) * NEURONS + neurons), NEURONS))


def lean_loop(spiking, sources, learns, before, base):
    """With its inputs laid out beforehand, and no checks. A spike sets a trace to 1, which saves the cap."""
    trace, decay, snapshots = np.zeros(CELLS, np.float32), np.float32(0.9999), []
    for tick, cells in enumerate(spiking):
        np.multiply(trace, decay, out=trace)
        if cells is not None:
            trace[cells] = 1
        if tick in COMMANDS:
            snapshots.append(trace.copy())
    return np.maximum(before + np.where(learns, np.float32(-0.05) * snapshots[-1][sources], 0), np.float32(-0.9) * base)


def timed(work, parts_of=lambda result: {}):
    """Median milliseconds over nine calls, of the whole and of its parts; and the last result."""
    rows = []
    for _ in range(11):  # the first two build the kernels and pin the memory
        began = time.perf_counter()
        result = work()
        whole, parts = time.perf_counter() - began, parts_of(result)
        rows.append({"all": whole, "without input_checks": whole - parts.get("input_checks", 0), **parts})
    return {name: 1e3 * statistics.median(own[name] for own in rows[2:]) for name in rows[0]}, result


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
    kept = np.isin(neuron, kc)
    by_tick = np.split(np.searchsorted(kc, neuron[kept]), np.searchsorted(step[kept], np.arange(1, TICKS)))
    laid_out = [own if len(own) else None for own in by_tick], np.searchsorted(kc, sources), labels == "a1"
    theirs, expected = timed(lambda: lean_loop(*laid_out, befores[0], base))
    ours, result = timed(lambda: whole_trial(step, neuron), lambda own: own.timing)
    assert result.delta_after.tobytes() == expected.tobytes()
    print(f"one trial, NumPy loop: {theirs['all']:.1f} ms")
    print(f"one trial, native, with preparing and checks: {ours['all']:.2f} ms, of which kernels {ours['kernels']:.2f}")
    record("plasticity", ours["all"])
    record("plasticity", theirs["all"], "NumPy")

    for ticks in TICKS, 100 * TICKS:
        given = spikes(random, kc, ticks)
        tracemalloc.start()
        whole_trial(*given, ticks)
        print(f"peak memory at {ticks:,} ticks: {tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB")
        tracemalloc.stop()

    prepared = [prepare_events(*spikes(random, kc), kc, TICKS, COMMANDS) for _ in range(TRIALS)]
    outputs = set()
    for own in dict.fromkeys(("cpu", device)):
        times, results = timed(
            lambda own=own: run_many(prepared, sources, labels, "a1", befores, base, device=own),
            lambda results: results[0].timing,
        )
        outputs.add(b"".join(each.delta_after.tobytes() + each.snapshots.tobytes() for each in results))
        del times["preparation"]  # done beforehand
        print(f"{TRIALS} trials, {own}, ms:", ", ".join(f"{name} {ms:.1f}" for name, ms in times.items()))
    assert len(outputs) == 1


if __name__ == "__main__":
    main()
