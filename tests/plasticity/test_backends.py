"""The rule on worked examples, and the fast back ends against the reference."""

import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from spiking import ARRAYS, as_bytes, events, run_small_trial, synapses

from leadline.native.cuda_kernels import PLASTICITY
from leadline.plasticity import COMPARTMENTS, backends, prepare_events, run, run_many
from leadline.plasticity.trials import _BACKENDS

TINY = np.finfo(np.float32).tiny
PROPERTY = settings(max_examples=200, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))


@pytest.fixture(params=["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    return request.param


def test_small_trial_follows_the_rule_and_a_command_sees_its_own_ticks_spike(backend):
    result = run_small_trial(decay=0.5, eta_mv=0.5, device=backend)
    assert result.snapshots.tolist() == [[0, 0, 0], [0.25, 1, 0]]
    assert result.sampled_trace.tolist() == [0.25, 1, 0]
    assert result.final_trace.tolist() == [2**-8, 0.5, 0]
    assert result.delta_after.tobytes() == np.float32([-0.125, -0.75, 0, -0.5]).tobytes()


def test_delta_stops_at_its_floor(backend):
    base = np.float32([0.3, 0.7, 1, 1])
    after = run_small_trial(eta_mv=3e38, floor_fraction=0.6, base_candidate=base, device=backend).delta_after
    assert after.tolist() == [*(np.float32(-0.6) * base[:2]), 0, -0.5]


@pytest.mark.parametrize("changes", [{"frozen": True}, {"d": 0}, {"command_steps": []}, {"compartment": "B2B'2a"}])
def test_nothing_to_learn_leaves_every_byte_and_no_zero_turns_negative(backend, changes):
    result = run_small_trial(device=backend, **changes)
    assert result.delta_after.tobytes() == synapses()["delta_before"].tobytes()
    assert not any(np.signbit(getattr(result, name)).any() for name in ARRAYS[:3])
    assert result.snapshots.shape == (len(events(**changes)["command_steps"]), 3)


def test_no_synapses_and_no_spikes_are_a_trial_too(backend):
    none = {name: array[:0] for name, array in synapses().items() if name != "compartment"}
    result = run_small_trial(step=np.int32([]), neuron_idx=np.int32([]), device=backend, **none)
    float_labels = none | {"candidate_compartments": np.array([])}
    assert as_bytes(run_small_trial(**float_labels)) == as_bytes(run_small_trial(**none))
    assert (result.delta_after.shape, result.final_trace.tolist()) == ((0,), [0, 0, 0])


@pytest.mark.parametrize("flushing", [False, True])
def test_subnormals_survive_even_if_the_caller_flushes_them(backend, flushing):
    torch.set_flush_denormal(flushing)
    try:
        result = run_small_trial(steps=151, command_steps=[140], decay=0.5, eta_mv=0.25, device=backend)
        still_flushing = np.float32(TINY) * np.float32(0.5) == 0
    finally:
        torch.set_flush_denormal(False)
    assert result.final_trace.tolist() == [2**-149, 2**-142, 0]
    assert result.delta_after[0] == -(2**-141)
    assert still_flushing == flushing


def test_product_is_rounded_before_it_is_added(backend):
    trace, eta = np.float32(0.9) * np.float32(0.9), np.float32(0.1)
    before = -np.random.default_rng(0).random(999, np.float32) / 8
    many = {"candidate_sources": np.full(999, 2, np.int32), "candidate_compartments": ["a1"] * 999}
    result = run_small_trial(
        decay=0.9, eta_mv=eta, delta_before=before, base_candidate=np.ones(999, "f"), device=backend, **many
    )
    assert np.array_equal(result.delta_after, before + -eta * trace)
    assert not np.array_equal(result.delta_after, np.float32(before - np.float64(eta) * np.float64(trace)))


@pytest.mark.parametrize("decay", [0.5, 0.51, 0.75, 0.9, 0.99, 1e-45, 1.0])
def test_trace_that_has_stopped_changing_is_the_same_as_tick_by_tick(device, decay):
    changes = {"steps": 17_000, "command_steps": range(0, 17_000, 7), "decay": decay}
    assert as_bytes(run_small_trial(device=device, **changes)) == as_bytes(
        run_small_trial(device="reference", **changes)
    )


def positive(maximum):
    common = st.sampled_from([0.5, 0.9, 0.9999, 1.0, 0.05, float(np.nextafter(np.float32(1), np.float32(0)))])
    return common | st.floats(2**-149, maximum, width=32)


@st.composite
def trials(draw, count):
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    kc = np.sort(random.choice(60, draw(st.integers(1, 40)), replace=False)).astype(np.int32)
    size = draw(st.sampled_from([0, 1, 7, 33, 300]))
    base = (10 ** random.uniform(draw(st.sampled_from([-40, -1])), 1, size)).astype(np.float32)
    shared = {"candidate_sources": random.choice(kc, size), "base_candidate": base}
    shared["candidate_compartments"] = random.choice(COMPARTMENTS, size)
    each = []
    for _ in range(count):
        steps, floor = draw(st.integers(1, 200)), draw(st.sampled_from([0.9, 1, 0.001]))
        ticks, neurons = np.nonzero(random.random((steps, 60)) < draw(st.sampled_from([0.01, 0, 0.2, 1])))
        commands = sorted(draw(st.sets(st.integers(0, steps - 1), max_size=5)))
        fractions = random.choice(np.float32([0, 1, 0.5, 0.999, 1e-38]), size)
        each.append(
            {
                "prepared": prepare_events(ticks.astype(np.int32), neurons.astype(np.int32), kc, steps, commands, 60),
                "compartment": draw(st.sampled_from(COMPARTMENTS)),
                "delta_before": np.float32(-floor) * base * fractions + np.float32(0),
                "d": draw(st.sampled_from([1, 1, 1, 0])),
                "frozen": draw(st.sampled_from([False, False, False, True])),
                "eta_mv": draw(positive(2.0**127)),
                "floor_fraction": floor,
                "decay": draw(positive(1)),
            }
        )
    return shared, each


@PROPERTY
@given(drawn=st.integers(1, 4).flatmap(trials))
def test_trials_alone_and_in_one_launch_equal_the_reference(device, drawn):
    shared, each = drawn
    expected = [as_bytes(run(**shared, **trial, device="reference")) for trial in each]
    assert as_bytes(run(**shared, **each[0], device=device)) == expected[0]
    per_trial = {name: [trial[name] for trial in each] for name in each[0]}
    assert list(map(as_bytes, run_many(**shared, **per_trial, device=device))) == expected


def test_parameter_sets_share_one_trial(device):
    decays = np.linspace(0.5, 1, 300)
    results = run_many(prepare_events(**events()), **synapses(), decay=decays, device=device)
    assert list(map(as_bytes, results)) == [
        as_bytes(run_small_trial(decay=decay, device="reference")) for decay in decays
    ]


def test_repeats_never_accumulate_and_the_result_says_how_it_was_made(backend):
    result = run_small_trial(repeats=3, decay=0.5, device=backend)
    assert as_bytes(result) == as_bytes(run_small_trial(decay=0.5))
    audit = result.audit
    assert (audit["decay_bits"], audit["kc_spikes"], audit["synapses"], audit["repeats"]) == ("0x3f000000", 3, 4, 3)
    assert audit["versions"]["numpy"] == np.__version__
    kernel = audit["receipt"] and audit["receipt"]["inputs"]["kernel"]
    assert kernel == (PLASTICITY.source if backend == "cuda" else None)
    assert {"preparation", "build", "transfers", "kernels"} <= result.timing.keys()


def test_results_are_read_only_and_nothing_of_the_callers_is_kept_or_changed(backend):
    spikes, rest = events(), synapses()
    prepared = prepare_events(**spikes)
    result = run(prepared, **rest, frozen=True, device=backend)
    inputs = [array for array in (spikes | rest).values() if isinstance(array, np.ndarray)]
    for output in *(getattr(result, name) for name in ARRAYS), prepared.kc, prepared.spike_steps:
        assert not any(np.shares_memory(output, array) for array in inputs)
        with pytest.raises(ValueError, match="WRITEABLE"):
            output.flags.writeable = True
    assert all(array.flags.writeable for array in inputs)
    assert all(np.array_equal((spikes | rest)[name], array) for name, array in (events() | synapses()).items())


def test_memory_grows_with_neither_ticks_nor_neurons():
    def peak(size):
        tracemalloc.start()
        try:
            run_small_trial(steps=size, n_neurons=size, decay=0.99)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2**31 - 1) < peak(20_000) + 10_000


def test_slow_decay_does_not_lengthen_the_tables_of_the_others():
    prepared, decays = prepare_events(**events(steps=10**6)), [*np.linspace(0.5, 0.9, 99), 0.9999]
    tracemalloc.start()
    try:
        run_many(prepared, **synapses(), decay=decays)
        assert tracemalloc.get_traced_memory()[1] < 2 * 4 * 10**6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("array", "index", "value", "message"),
    [
        ("last", 0, 1.5, "a trace"),
        ("sampled", 0, -0.0, "a trace"),
        ("after", 0, -1, "floor"),
        ("after", 3, -0.6, "not to"),
    ],
)
def test_wrong_output_fails_the_check_after_the_run(monkeypatch, array, index, value, message):
    def faulty(*arguments):
        outputs = backends.run_native(*arguments)
        getattr(outputs, array)[0, index] = value
        return outputs

    monkeypatch.setitem(_BACKENDS, "cpu", faulty)
    with pytest.raises(RuntimeError, match=message):
        run_small_trial()
