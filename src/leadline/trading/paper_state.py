"""A paper account's saved state: JSON with a checksum, by field name, so it does not depend on a build's layout."""

import hashlib
import json
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from leadline.runs import formats
from leadline.runtime.errors import LeadlineError
from leadline.trading.live_events import EventBuilderState


class PaperState(TypedDict):
    identity: dict[str, object]  # the settings, the instrument and the horizons, which must match to restore it
    accounts: object
    orders: object
    used: object  # the consumed liquidity
    gate: EventBuilderState
    warm: bool
    streams: list[str]  # each forecaster's state, in base64


def encode_state(state: PaperState) -> bytes:
    return json.dumps(
        {"format_version": formats.PAPER_STATE.version, "sha256": _digest(state), "paper": state}
    ).encode()


def decode_state(content: bytes) -> PaperState:
    try:
        stored = json.loads(content)
        formats.PAPER_STATE.require_known(stored["format_version"], "restore_state")
        state: PaperState = stored["paper"]
        if _digest(state) != stored["sha256"]:
            raise ValueError("the checksum differs")
    except LeadlineError:
        raise
    except (ValueError, TypeError, LookupError) as error:
        raise LeadlineError("The state is damaged, or is not what a paper account's save_state() gave.") from error
    return state


def records_to_json(records: NDArray[Any]) -> object:
    if records.dtype.names is None:
        return records.tolist()
    return {name: records_to_json(records[name]) for name in records.dtype.names}


def fill_records(records: NDArray[Any], stored: Any) -> None:
    """Inverts `records_to_json`, in place."""
    if records.dtype.names is None:
        records[...] = np.array(stored, records.dtype).reshape(records.shape)
    for name in records.dtype.names or ():
        fill_records(records[name], stored[name])


def _digest(state: PaperState) -> str:
    return hashlib.sha256(json.dumps(state).encode()).hexdigest()
