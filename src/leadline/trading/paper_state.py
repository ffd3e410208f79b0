"""A paper account's saved state: JSON with a checksum, by field name, so it does not depend on a build's layout."""

import hashlib
import json
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from leadline.runs import versions
from leadline.runtime.messages import LeadlineError
from leadline.trading.live_events import EventBuilderState

# The keys under which the format stores those fields of native/sim/state.hpp that it does not call by their names.
_STORED_KEYS = {
    "signal_column": "column",
    "inverse_size": "per_size",
    "next_table_row": "next_file_order",
    "outside_segments": "outside",
    "waited_for_book": "waited",
    "consumed_levels": "used_levels",
    "next_report_ts": "next_news_ts",
    "exchange": "ledger",
    "sum_bound": "load",
    "blocked": "barred",
    "local": "belief",
    "risk": "guard",
    "blocked_side": "barred_side",
    "atr": "range",
    "strategy_state": "memory",
    "mean_deviation": "usual_deviation",
    "up_to_date": "settled",
    "intent": "plan",
    "status": "stage",
    "local_leaves_qty": "believed_left",
    "displayed": "shown",
    "first_report": "first_news",
    "later_report": "later_news",
    "paid": "fees",
    "beyond_depth": "out_of_sight",
    "leaves_qty": "left",
    "queue_ahead": "ahead",
}


class PaperState(TypedDict):
    identity: dict[str, object]  # the settings, the instrument and the horizons, which must match to restore it
    accounts: object
    orders: object
    used: object  # the consumed liquidity
    gate: EventBuilderState
    warm: bool
    has_volume: bool
    sample_ns: int
    streams: list[str]  # each forecaster's state, in base64


def encode_state(state: PaperState) -> bytes:
    document = {"format_version": versions.PAPER_STATE.version, "sha256": _digest(state), "paper": state}
    return json.dumps(document).encode()


def decode_state(content: bytes) -> PaperState:
    try:
        stored = json.loads(content)
        versions.PAPER_STATE.require_known(stored["format_version"], "restore_state")
        if _digest(stored["paper"]) != stored["sha256"]:
            raise ValueError("the checksum differs")
        state: PaperState = versions.PAPER_STATE.upgrade(stored, Path())["paper"]
    except LeadlineError:
        raise
    except (ValueError, TypeError, LookupError) as error:
        raise LeadlineError("The state is damaged, or is not what a paper account's save_state() gave.") from error
    return state


def records_to_json(records: NDArray[Any]) -> object:
    if records.dtype.names is None:
        return records.tolist()
    return {_STORED_KEYS.get(name, name): records_to_json(records[name]) for name in records.dtype.names}


def fill_records(records: NDArray[Any], stored: Any) -> None:
    """Inverts `records_to_json`, in place."""
    if records.dtype.names is None:
        records[...] = np.array(stored, records.dtype).reshape(records.shape)
    for name in records.dtype.names or ():
        fill_records(records[name], stored[_STORED_KEYS.get(name, name)])


def _digest(state: PaperState) -> str:
    return hashlib.sha256(json.dumps(state).encode()).hexdigest()
