"""Logging what a strategy or an agent does, for an offline learner. env/logged_actions.py reads a log back."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from leadline.agents.env.logged_actions import decode_actions
from leadline.agents.env.trading_env import BRANCHES, FLAT, LONG, NEEDS_A_LIMIT, SHORT
from leadline.agents.strategy import PolicySimulation
from leadline.data.market import Ints, Market
from leadline.runs import formats
from leadline.runs.settings import override
from leadline.runtime.errors import LeadlineError, warn_all
from leadline.runtime.files import atomic_write, require_absent
from leadline.trading.backtest import BacktestRequest, prepare_backtest
from leadline.trading.notices import about_trading
from leadline.trading.simulator.structs import FILL, ORDER_TYPES, SENT, Records

_PASSIVE, _URGENT = BRANCHES["type"].index("passive"), BRANCHES["urgency"].index("high")
_STYLES = np.array([{"market": 0, "ioc": 1}.get(name, _PASSIVE) for name in ORDER_TYPES])


def actions_of(journal: Records, ts: Ints, latency_ns: int, limit: int, *, quotes: bool) -> Ints:
    """Returns the action at each event that is nearest to the strategy's target then, as [events, branches].

    That is its position, plus its last order while that is in flight. A maker's quotes have no side, so there it is the
    position alone. Nothing later than the event counts.
    """
    fills, orders, events = journal[journal["kind"] == FILL], journal[journal["kind"] == SENT], np.arange(len(ts))
    target = np.cumsum(np.bincount(fills["event"], fills["side"] * fills["lots"], len(ts))).astype(np.int64)
    style = np.zeros(len(ts), np.int64)
    if len(orders):
        sent_at = np.searchsorted(ts, orders["ts"], "right") - 1
        last = np.searchsorted(sent_at, events, "right") - 1
        order, before = orders[last], target[sent_at[last]]
        in_flight = (last >= 0) & (ts <= order["ts"] + latency_ns) & (not quotes)
        target, style = (
            np.where(in_flight, before + order["side"] * order["lots"], target),
            _STYLES[order["subtype"]] * (last >= 0),
        )
    sizes = np.maximum(limit >> np.array([2, 1, 0]), 1)
    size = np.abs(np.abs(target)[:, None] - sizes).argmin(1)
    return np.column_stack([np.array([SHORT, FLAT, LONG])[np.sign(target) + 1], size, style, np.full(len(ts), _URGENT)])


def require_writable_log(out: Path, *, force: bool) -> None:
    if out.suffix != ".parquet":
        raise LeadlineError(f"{out}: a log is a Parquet file, so end its name with .parquet.")
    require_absent(out, force=force)


def make_log(market: Market, request: BacktestRequest, out: Path | None) -> pa.Table:
    """Logs the request's strategy over all of the market, seen or not. Only changes of action are kept."""
    if not (limit := request.config.risk.position_limit):
        raise LeadlineError(NEEDS_A_LIMIT)
    prepared = prepare_backtest(
        market, replace(request, config=override(request.config, {"backtest.include_seen": True}))
    )
    account, notices = prepared.account, list(prepared.notices)
    simulation, params = account.simulation, account.simulation.params.build(account.config)
    if isinstance(simulation, PolicySimulation):
        accounts, codes = simulation.roll_out(account.segments, params)
        events = np.flatnonzero(codes >= 0)
        actions = decode_actions(codes[events])
    else:
        replayed = simulation.run(account.engine, account.segments, params, journal=True, orders=True)
        accounts, quotes = replayed.accounts, request.strategy.name == "maker"
        notices += about_trading(account, account.run())
        if quotes or (_STYLES[simulation.options.file["type"]] == _PASSIVE).any():
            notices.append("A log has no prices, so it shows a resting order only by its fills, and after them.")
        events = np.flatnonzero(np.append(np.diff(market.ts) > 0, True))  # the last of each time
        actions = actions_of(replayed.journals[0], market.ts, int(params["latency_ns"][0]), limit, quotes=quotes)[
            events
        ]
    if not accounts["exchange"]["fills"][0]:
        notices.append("The strategy never traded, so the log has nothing to teach.")
    new = np.append(True, (actions[1:] != actions[:-1]).any(1))
    columns = {name: pa.array(choices).take(actions[new, i]) for i, (name, choices) in enumerate(BRANCHES.items())}
    tuned = max(
        [request.config.tuned.until_ns - 1, 0, *(model.provenance.learned_until_ts for model in request.models)]
    )
    metadata = {
        "format_version": formats.ACTION_LOG.version,
        "symbol": market.symbol,
        "last_ts": int(market.ts[-1]),
        "tuned_until_ts": tuned,
    }
    table = pa.table({"ts": market.ts[events[new]], **columns}, metadata={"leadline": json.dumps(metadata)})
    warn_all(notices)
    if out:
        with atomic_write(out) as file:
            pq.write_table(table, file)
    return table
