import re
from dataclasses import replace

import numpy as np
import pytest
from spiking import events, run_small_trial, synapses

from leadline.plasticity import prepare_events, run_many

NON_NUMBERS = True, np.True_, "0.5", None, [0.5]
REFUSED = {
    "step": [
        *([1, 3, 3, 8], np.int64([1, 3, 3, 8]), np.int32([[1, 3, 3, 8]]), np.ma.array(np.int32([1, 3, 3, 8]))),
        *map(np.int32, ([1, 3, 3], [3, 1, 3, 8], [-1, 3, 3, 8], [1, 3, 3, 10])),
    ],
    "neuron_idx": [np.float32([2, 0, 5, 5]), *map(np.int32, ([2, 5, 0, 5], [2, 5, 5, 5], [2, -1, 5, 5], [2, 0, 9, 5]))],
    "kc": [np.int64([2, 5, 7]), *map(np.int32, ([], [2, 7, 5], [2, 5, 5, 7], [-1, 2, 5, 7], [2, 5, 7, 9]))],
    "steps": [0, 10.0, 2**31, *NON_NUMBERS],
    "n_neurons": [0, 9.0, 2**31, *NON_NUMBERS],
    "command_steps": [
        *([3, 0], [3, 3], [-1], [10], [2**70], [1.0], [False, True], [0, True], 3, None, "3"),
        *(np.float32([1]), np.array([False, True]), np.int32([[1]]), np.uint64([3, 1]), np.int64([2**32])),
    ],
    "candidate_sources": [np.int64([2, 5, 7, 5]), np.int32([2, 5, 7, 0]), np.int32([2, 5, 7, -1]), [2, 5, 7, 5]],
    "candidate_compartments": [
        *(np.array([b"a1"] * 4), np.array(["a1"] * 4, object), np.zeros(4), "a1a1"),
        *(["a1"] * 3, ["a1", "a1", "a1", "A1"], ["a1", "a1", "a1", 1], ["a1\0"] * 4),
    ],
    "compartment": ["a2", b"a1", 1, None, ["a1"]],
    "compartments": [[], ["a1", "a1"], "a1"],
    "base_candidate": [np.ones(4), np.ones(3, "f"), *(np.float32([1, 1, bad, 1]) for bad in (0, -1, np.inf, np.nan))],
    "delta_before": [
        *(np.zeros(4), np.zeros(5, "f"), np.zeros((1, 4), "f")),
        *(np.float32([0, bad, 0, 0]) for bad in (-0.0, 1e-45, -0.9000001, -np.inf, np.nan)),
    ],
    "d": [2, -1, 1.0, *NON_NUMBERS],
    "frozen": [0, 1, "no", None],
    "eta_mv": [0, -0.1, 1e-46, 1e39, 10**400, np.inf, np.nan, *NON_NUMBERS],
    "floor_fraction": [0, 1.0000001, 1e-46, np.nan, *NON_NUMBERS],
    "decay": [0, -0.5, 1 + 1e-12, 1e-46, np.nan, *NON_NUMBERS],
    "device": ["gpu", None],
    "repeats": [0, 1.0, True],
    "prepared": [None, events()],
}
FORGED = {
    "kc": [np.int32([5, 2, 7]), np.int32([2, 5, 9])],
    "offsets": [np.int32([0, 1, 3, 3]), *map(np.int64, ([0, 1, 3], [1, 1, 3, 3], [0, 1, 3, 4], [0, 9, 3, 3]))],
    "spike_steps": [np.int64([1, 3, 8]), *map(np.int32, ([1, 8, 3], [1, 3, 3], [-1, 3, 8], [1, 3, 10]))],
    "command_steps": [np.int32([3, 0]), np.int32([10])],
    "steps": [True, 0],
    "n_neurons": [None],
    "seconds": ["soon"],
}


@pytest.mark.parametrize("name", REFUSED)
def test_bad_argument_is_refused_by_name(name):
    for value in REFUSED[name]:
        with pytest.raises(ValueError, match=rf"^(\w+ and )?{name} (and \w+ )?must"):
            run_small_trial(**{name: value})


@pytest.mark.parametrize("name", FORGED)
def test_forged_prepared_is_refused(name):
    for value in FORGED[name]:
        with pytest.raises(ValueError, match=rf"^prepared\.{name} must"):
            run_small_trial(prepared=replace(prepare_events(**events()), **{name: value}))


def test_floor_that_underflows_is_refused():
    with pytest.raises(ValueError, match="floor_fraction times base_candidate"):
        run_small_trial(floor_fraction=1e-30, base_candidate=np.full(4, 1e-30, "f"), delta_before=np.zeros(4, "f"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"decay": [0.5, 0.6], "eta_mv": [0.1]}, "decay must have 1 trials as eta_mv does"),
        ({"decay": []}, "decay must have a trial"),
        ({"decay": [0.5, True]}, "not True. That is in trial 1."),
        ({"floor_fraction": [0.9, 0.1]}, "delta_before must lie"),
        ({"prepared": [prepare_events(**events(kc=np.int32([2, 5, 7, *more]))) for more in ([], [8])]}, "same kc"),
    ],
)
def test_trials_that_do_not_go_together_are_refused(changes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        run_many(**{"prepared": prepare_events(**events())} | synapses(**changes))


def test_other_compartments_can_be_named():
    names = {"compartments": ["x", "y"], "candidate_compartments": list("xyxy"), "compartment": "y"}
    assert run_small_trial(eta_mv=0.25, **names).delta_after.tolist() == [0, -0.5, 0, -0.75]
