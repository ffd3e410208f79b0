"""Eligibility-trace plasticity, with the same bits from NumPy, native code and CUDA.

docs/plasticity.md gives the rule. The names below are the public interface.
"""

from leadline.plasticity.inputs import Prepared, prepare_events
from leadline.plasticity.trials import COMPARTMENTS, Result, run, run_many

__all__ = ["COMPARTMENTS", "Prepared", "Result", "prepare_events", "run", "run_many"]
