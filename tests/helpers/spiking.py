"""What the tests of plasticity share."""

import numpy as np

from leadline.plasticity import prepare_events, run

ARRAYS = "sampled_trace", "final_trace", "snapshots", "delta_after"


def events(**changes):
    """Cell 2 spikes at tick 1, cell 5 at ticks 3 and 8, and cell 7 never. Neuron 0 is no KC."""
    defaults = {"step": np.int32([1, 3, 3, 8]), "neuron_idx": np.int32([2, 0, 5, 5]), "kc": np.int32([2, 5, 7])}
    return defaults | {"steps": 10, "command_steps": [0, 3], "n_neurons": 9} | changes


def synapses(**changes):
    return {
        "candidate_sources": np.int32([2, 5, 7, 5]),
        "candidate_compartments": np.array(["a1", "a1", "a1", "y2a'1"]),
        "compartment": "a1",
        "delta_before": np.float32([0, -0.25, 0, -0.5]),
        "base_candidate": np.float32([1, 1, 1, 1]),
    } | changes


def run_small_trial(**changes):
    """Runs the trial above, with other values for any arguments."""
    event_changes = {name: changes.pop(name) for name in events() if name in changes}
    return run(**{"prepared": prepare_events(**events(**event_changes))} | synapses(**changes))


def as_bytes(result):
    return [(getattr(result, name).shape, getattr(result, name).tobytes()) for name in ARRAYS]
