"""The rule as it is written, tick by tick, in NumPy. The other back ends must give its bytes."""

import numpy as np

from leadline.plasticity.inputs import Floats, Synapses, Trial


def run_trial(synapses: Synapses, trial: Trial) -> tuple[Floats, Floats, Floats, Floats]:
    """Returns the sampled trace, the final trace, the snapshots and the new deltas."""
    events = trial.events
    order = np.argsort(events.spike_steps, kind="stable")
    cells = np.repeat(np.arange(len(events.kc)), np.diff(events.offsets))[order]
    ticks, starts = np.unique(events.spike_steps[order], return_index=True)
    spiking_cells = dict(zip(ticks.tolist(), np.split(cells, starts)[1:], strict=True))
    command_rows = {tick: row for row, tick in enumerate(events.command_steps.tolist())}

    trace = np.zeros(len(events.kc), np.float32)
    snapshots = np.empty((len(command_rows), len(events.kc)), np.float32)
    for tick in range(events.steps):
        trace *= trial.decay
        if tick in spiking_cells:
            trace[spiking_cells[tick]] += np.float32(1)
        np.minimum(trace, np.float32(1), out=trace)
        if tick in command_rows:
            snapshots[command_rows[tick]] = trace

    sampled = snapshots[-1] if len(snapshots) else np.zeros_like(trace)
    if trial.frozen:
        return sampled, trace, snapshots, trial.delta_before
    learns = (synapses.compartments == trial.compartment) & (trial.d == 1)
    delta = trial.delta_before + np.where(learns, -trial.eta * sampled[synapses.sources], np.float32(0))
    lower = -trial.floor * synapses.base
    return sampled, trace, snapshots, np.where(delta > lower, delta, lower)
