"""A paper account's saved state: JSON with a checksum, by field name, so it does not depend on a build's layout."""

import base64
import hashlib
import json
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from leadline.data.market import LEVELS
from leadline.native import _core
from leadline.runs import versions
from leadline.runs.settings import override
from leadline.runtime.messages import LeadlineError
from leadline.trading.paper_engine import PaperEngine
from leadline.trading.quantities import lots_text
from leadline.trading.simulator.structs import ORDER_SLOT, USER_ACCOUNT, Records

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


class EventBuilderState(TypedDict):
    status: str
    last_ts: int
    last_event_ts: int
    lapse_ts: int
    last_values: list[int]
    waiting: list[list[int]]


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
    strategy: NotRequired[dict[str, object]]  # a user's: its account, slots and state
    agent: NotRequired[tuple[object, list[object]]]  # its state, and its policy's memory
    feed: NotRequired[tuple[list[float], list[int]]]


def save_state(engine: PaperEngine) -> bytes:
    native, events = engine.native, engine.native.events
    accounts, orders, consumed = map(records_to_json, engine.accounts.records())
    state = PaperState(
        identity={"terms": records_to_json(engine.params), **engine.identity},
        has_volume=native.has_volume,
        sample_ns=native.sample_ns,
        accounts=accounts,
        orders=orders,
        used=consumed,
        gate=EventBuilderState(
            status=_core.STATUSES[native.status],
            last_ts=events.last_ts,
            last_event_ts=events.last_event_ts,
            lapse_ts=events.outage_ts,
            last_values=native.last_values,
            waiting=[trade[:4] for trade in events.waiting],  # live trades have no matches
        ),
        warm=native.is_warm,
        streams=[base64.b64encode(stream.save_state()).decode() for stream in engine.streams],
    )
    if engine.program:
        state["strategy"] = {name: records_to_json(records, {}) for name, records in _user_records(engine).items()}
    if engine.agent:
        state["agent"] = records_to_json(engine.agent_state, {}), [tensor.tolist() for tensor in engine.agent.memory]
    if engine.feed:
        state["feed"] = engine.feed.export_state()
    document = {"format_version": versions.PAPER_STATE.version, "sha256": _digest(state), "paper": state}
    return json.dumps(document).encode()


def restore_state(engine: PaperEngine, content: bytes, *, edited: bool) -> None:
    """If the state is refused, the account stays as it was."""
    saved, native, events = _decoded(content), engine.native, engine.native.events
    params, rules = _saved_params(engine, saved, edited=edited)
    backups = [stream.save_state() for stream in engine.streams]
    try:
        for stream, encoded in zip(engine.streams, saved["streams"], strict=True):
            stream.restore_state(base64.b64decode(encoded))
    except LeadlineError as error:
        for stream, backup in zip(engine.streams, backups, strict=True):
            stream.restore_state(backup)
        raise LeadlineError("The state is from an account with another run.") from error
    for records, stored in zip(
        engine.accounts.records(), (saved["accounts"], saved["orders"], saved["used"]), strict=True
    ):
        fill_records(records, stored)
    for name, records in _user_records(engine).items():
        fill_records(records, saved["strategy"][name], {})
    if agent := engine.agent:
        fill_records(engine.agent_state, saved["agent"][0], {})
        agent.memory = tuple(old.new_tensor(new) for old, new in zip(agent.memory, saved["agent"][1], strict=True))
    if engine.feed:
        engine.feed.import_state(*saved["feed"])
    gate = saved["gate"]
    native.status, native.last_values = _core.STATUSES.index(gate["status"]), gate["last_values"]
    events.last_ts, events.last_event_ts, events.outage_ts = gate["last_ts"], gate["last_event_ts"], gate["lapse_ts"]
    events.waiting = [[*trade, 0, 0] for trade in gate["waiting"]]
    if engine.contract.kind == "book" and gate["last_values"]:
        events.set_last_book(np.array(gate["last_values"]).reshape(1, 4, LEVELS))
    native.is_warm, native.has_volume, native.sample_ns = saved["warm"], saved["has_volume"], saved["sample_ns"]
    engine.params[:] = params
    native.check()
    settings = {f"risk.{name}": params[name].item() for name in rules}
    if settings.get("risk.position_limit"):
        settings["risk.position_limit"] = lots_text(settings["risk.position_limit"])
    engine.config = override(engine.config, settings)


def _saved_params(engine: PaperEngine, saved: PaperState, *, edited: bool) -> tuple[Records, set[str]]:
    """Checks that the state is this account's. Returns its parameters, and the risk rules that are taken from them.

    Where nothing else is asked for, the account goes on under the rules that it was saved under.
    """
    params, expected, identity = engine.params.copy(), engine.params.copy(), dict(saved["identity"])
    fill_records(params, identity.pop("terms"))
    own, now = identity.get("strategy"), engine.identity.get("strategy")
    if edited and isinstance(own, dict) and isinstance(now, dict):
        identity["strategy"] = own = own | {name: now[name] for name in ("sha256", "params")}
    risk, costs = engine.config.risk, engine.config.costs
    rules = set() if "enabled" in risk.model_fields_set else risk.rules_not_given
    is_open = {
        "volume_share": "volume_share" not in costs.model_fields_set,
        "order_level": "queue" not in costs.model_fields_set,
        "equity": engine.contract.is_inverse and "equity" not in risk.model_fields_set,
    }
    for name in *rules, *filter(is_open.get, is_open):
        expected[name] = params[name]
    if identity != engine.identity or params != expected:
        counts = {"strategy.size": "size", "risk.position_limit": "position_limit"}
        advice = "".join(
            f' It had {setting} = "{lots_text(count)}".'
            for setting, name in counts.items()
            if (count := params[name].item()) and count != expected[name]
        )
        if isinstance(own, dict) and isinstance(now, dict):
            advice += _strategy_change(own, now)
        trader = "agent" if engine.agent else "strategy"
        raise LeadlineError(f"The state is from an account with another {trader}, instrument or setting.{advice}")
    return params, rules


def _strategy_change(saved: dict[str, object], now: dict[str, object]) -> str:
    if declared := [name for name in ("state", "slots", "features") if saved[name] != now[name]]:
        return f" Its `{declared[0]}` was declared otherwise."
    change = "Its code was different" if saved["sha256"] != now["sha256"] else f"Its parameters were {saved['params']}"
    return f" {change}. To go on with the change, give edited=True, or --edited." if saved != now else ""


def _user_records(engine: PaperEngine) -> dict[str, Records]:
    if not engine.program:
        return {}
    dtypes = {
        "user_accounts": USER_ACCOUNT,
        "user_slots": ORDER_SLOT,
        "user_states": engine.program.initial_state.dtype,
    }
    return {name.removeprefix("user_"): engine.accounts.state[name].view(dtype) for name, dtype in dtypes.items()}


def _decoded(content: bytes) -> PaperState:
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


def records_to_json(records: NDArray[Any], keys: dict[str, str] = _STORED_KEYS) -> object:
    if records.dtype.names is None:
        return records.tolist()
    return {keys.get(name, name): records_to_json(records[name]) for name in records.dtype.names}


def fill_records(records: NDArray[Any], stored: Any, keys: dict[str, str] = _STORED_KEYS) -> None:
    """Inverts `records_to_json`, in place."""
    if records.dtype.names is None:
        records[...] = np.array(stored, records.dtype).reshape(records.shape)
    for name in records.dtype.names or ():
        fill_records(records[name], stored[keys.get(name, name)])


def _digest(state: PaperState) -> str:
    return hashlib.sha256(json.dumps(state).encode()).hexdigest()
