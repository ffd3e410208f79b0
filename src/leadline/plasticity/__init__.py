"""Eligibility-trace plasticity, with the same bits from NumPy, native code and CUDA. docs/plasticity.md has the rule.

    prepared = prepare_events(step, neuron_idx, kc, steps, command_steps)
    result = run(prepared, candidate_sources, candidate_compartments, "a1", delta_before, base_candidate)

The names below are the public interface.
"""

from leadline.plasticity.events import Prepared, prepare_events
from leadline.plasticity.result import Result
from leadline.plasticity.running import COMPARTMENTS, run, run_many

__all__ = ["COMPARTMENTS", "Prepared", "Result", "prepare_events", "run", "run_many"]
