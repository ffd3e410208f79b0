"""The rule as it is written, tick by tick, in NumPy. The other paths must give its bytes."""

from collections.abc import Sequence

import numpy as np

from leadline.plasticity.events import Prepared
from leadline.plasticity.result import Clock, Outputs
from leadline.plasticity.rules import Floats
from leadline.plasticity.trials import Synapses, Trial


def compute(synapses: Synapses, trials: Sequence[Trial], clock: Clock) -> Outputs:
    sampled, last, snapshots, after = [], [], [], []
    with clock.timing("kernels"):
        for trial in trials:
            taken, trace = _traces(trial.events, trial.decay)
            sampled.append(taken[-1] if len(taken) else np.zeros_like(trace))
            last.append(trace)
            snapshots.append(taken)
            after.append(_updated(synapses, trial, sampled[-1]))
    return Outputs(np.stack(sampled), np.stack(last), np.concatenate(snapshots), np.stack(after))


def _traces(events: Prepared, decay: np.float32) -> tuple[Floats, Floats]:
    order = np.argsort(events.spike_steps, kind="stable")
    cells = np.repeat(np.arange(len(events.kc)), np.diff(events.offsets))[order]
    ticks, firsts = np.unique(events.spike_steps[order], return_index=True)
    spiking = dict(zip(ticks.tolist(), np.split(cells, firsts)[1:], strict=True))
    rows = {tick: row for row, tick in enumerate(events.command_steps.tolist())}

    trace, snapshots = np.zeros(len(events.kc), np.float32), np.empty((len(rows), len(events.kc)), np.float32)
    for tick in range(events.steps):
        trace *= decay
        if tick in spiking:
            trace[spiking[tick]] += np.float32(1)
        np.minimum(trace, np.float32(1), out=trace)
        if tick in rows:
            snapshots[rows[tick]] = trace
    return snapshots, trace


def _updated(synapses: Synapses, trial: Trial, sampled: Floats) -> Floats:
    if trial.frozen:
        return trial.before
    learns = (synapses.compartments == trial.compartment) & (trial.d == 1)
    out = trial.before + np.where(learns, -trial.eta * sampled[synapses.sources], np.float32(0))
    lower = -trial.floor * synapses.base
    return np.where(out > lower, out, lower)
