"""Logs of what a strategy or an agent did, for an offline learner: writing one, reading it, and following it.

A log holds no observations or rewards. They come from replaying it, under the learner's own features and costs.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

from leadline.agents.agent import PolicySimulation
from leadline.agents.env.actions import LONG, POSITIONS, QUOTES, SHORT, ActionSpace
from leadline.agents.env.demonstration import Demonstration, prepare_on_all_events
from leadline.agents.env.factory import MIN_DECISIONS, EnvFactory
from leadline.agents.env.trading_env import TradingEnv
from leadline.agents.env.vector import Wrapper
from leadline.data.market import Ints, Market, iso
from leadline.forecast.passages import tuning_in
from leadline.runs.ownership import require_replaceable
from leadline.runs.settings import override
from leadline.runs.versions import ACTION_LOG
from leadline.runtime.files import atomic_write, parsing
from leadline.runtime.messages import LeadlineError, note, warn_all
from leadline.trading.backtest import BacktestRequest
from leadline.trading.config import NEEDS_A_LIMIT
from leadline.trading.notices import about_trading
from leadline.trading.simulator.structs import FILL


def _metadata(symbol: str, last_ts: int, tuned_until_ts: int) -> dict[str, int | str]:
    version = ACTION_LOG.version
    return {"format_version": version, "symbol": symbol, "last_ts": last_ts, "tuned_until_ts": tuned_until_ts}


def require_writable_log(out: Path, *, force: bool, inputs: Sequence[object]) -> None:
    if out.suffix != ".parquet":
        raise LeadlineError(f"{out}: a log is a Parquet file, so end its name with .parquet.")
    require_replaceable(out, force=force, inputs=inputs)


def make_log(market: Market, request: BacktestRequest, out: Path | None) -> pa.Table:
    """Logs the request's strategy over all of the market, seen or not. Only changes of action are kept."""
    if "enabled" not in request.config.risk.model_fields_set:  # as for the agent that will learn from it
        request = replace(request, config=override(request.config, {"risk.enabled": True}))
    if not request.config.risk.position_limit:
        raise LeadlineError(NEEDS_A_LIMIT)
    prepared = prepare_on_all_events(market, request)
    account, notices, market = prepared.account, list(prepared.notices), prepared.account.market
    simulation, config = account.simulation, account.config
    if isinstance(simulation, PolicySimulation):
        replayed, codes = simulation.roll_out(account.segments, simulation.params.build(config))
        space, events = simulation.observations.actions, np.flatnonzero(codes >= 0)
        actions, has_traded = space.decode(codes[events]), replayed.accounts["exchange"]["fills"][0]
    else:
        space, shown = POSITIONS, Demonstration.of(account)
        notices += about_trading(account, account.run())
        if shown.quotes or shown.has_resting_orders:
            notices.append("A log has no prices, so it shows a resting order only by its fills, and after them.")
        events = np.flatnonzero(np.append(np.diff(market.ts) > 0, True))  # the last of each time
        actions, has_traded = shown.actions(space)[events], (shown.journal["kind"] == FILL).any()
    if not has_traded:
        notices.append("The strategy never traded, so the log has nothing to teach.")

    new = np.append(True, (actions[1:] != actions[:-1]).any(1))
    columns = {name: pa.array(choices).take(actions[new, i]) for i, (name, choices) in enumerate(space.choices.items())}
    learned_until = [model.provenance.learned_until_ts for model in request.models]
    tuned_until_ns = tuning_in(market, config.tuned).until_ns
    metadata = _metadata(market.symbol, int(market.ts[-1]), max(tuned_until_ns - 1, 0, *learned_until))
    table = pa.table({"ts": market.ts[events[new]], **columns}, metadata={"leadline": json.dumps(metadata)})
    warn_all(notices)
    if out:
        require_replaceable(out, force=True, sources=market.sources)
        with atomic_write(out) as file:
            pq.write_table(table, file)
    return table


def read_log(path: Path, market: Market, test_start: int, space: ActionSpace = POSITIONS) -> Ints:
    """Returns each event's action code, or -1 outside the log's span. A row holds from the last event of its time."""
    if not path.is_file():
        raise LeadlineError(f"{path}: no such log. `leadline agent log` writes one.")
    try:
        table = pq.read_table(path)
    except pa.ArrowException as error:
        raise LeadlineError(f"{path}: a log is a Parquet file, and this is none ({error}).") from error
    if missing := [name for name in ("ts", *space.choices) if name not in table.column_names]:
        raise LeadlineError(
            f"{path}: a log needs the column {missing[0]}, for these agent.actions. `leadline agent log` writes one."
        )
    ts, codes = _timestamps_ns(path, table["ts"]), np.full(len(table), space.first_code)
    for (name, choices), place_value in zip(space.choices.items(), space.place_values, strict=True):
        column = table[name]
        try:
            choice = pc.index_in(column.cast(pa.string()), pa.array(choices)).fill_null(-1).to_numpy()
        except pa.ArrowException as error:
            raise LeadlineError(f"{path}: the column {name} must hold text.") from error
        if (choice < 0).any():
            row = int(choice.argmin())
            raise LeadlineError(f"{path}: row {row + 1:,}: {name} is {column[row]}, not one of {', '.join(choices)}.")
        codes += place_value * choice
    with parsing(path):
        defaults = _metadata(market.symbol, int(ts[-1]), tuned_until_ts=0)
        metadata = defaults | json.loads((table.schema.metadata or {}).get(b"leadline", "{}"))
    metadata = ACTION_LOG.upgrade(metadata, path)
    if metadata["symbol"] != market.symbol:
        raise LeadlineError(f"{path}: this is a log of {metadata['symbol']}, and the market is {market.symbol}.")
    if metadata["tuned_until_ts"] > market.ts[test_start]:
        raise LeadlineError(
            f"{path}: it was fitted to events up to {iso(metadata['tuned_until_ts'])}, and would pass on some of "
            "the test part. Start that part later, with --test-from."
        )
    starts = np.maximum(np.searchsorted(market.ts, ts), np.searchsorted(market.ts, ts, "right") - 1)
    rows = np.searchsorted(starts, np.arange(len(market)), "right") - 1
    return np.where((rows >= 0) & (market.ts <= metadata["last_ts"]), codes[rows], -1)


def _timestamps_ns(path: Path, column: pa.ChunkedArray) -> Ints:
    if pa.types.is_timestamp(column.type):
        column = column.cast(pa.timestamp("ns", column.type.tz)).cast(pa.int64())
    if not pa.types.is_integer(column.type) or column.null_count or not len(column):
        expected = "a timestamp, or nanoseconds since 1970, in each of one or more rows"
        raise LeadlineError(f"{path}: ts must hold {expected}.")
    ts: Ints = column.to_numpy().astype(np.int64)
    if (back := np.diff(ts) < 0).any():
        raise LeadlineError(f"{path}: row {int(back.argmax()) + 2:,} is earlier than the one before it. Sort by ts.")
    return ts


class LoggedActions(Wrapper):
    """The envs take turns among the logs, whose actions stand in for the scripted strategies'."""

    def __init__(self, env: TradingEnv, logs: Sequence[Ints]) -> None:
        super().__init__(env, env.observation, state_key="following")
        device = env.observation.device
        codes = np.stack([log[env.data.events] for log in logs])
        self._quotes = env.data.actions == QUOTES
        self._actions = torch.from_numpy(env.data.actions.decode(codes).astype(np.int8)).to(device)
        self._log = torch.arange(len(env.observation), device=device) % len(logs)
        self._row, self._mirrored = env.env_field("row"), env.env_field("mirrored")

    def scripted_actions(self) -> torch.Tensor:
        actions = self._actions[self._log, self._row].long()
        if self._quotes:
            return torch.where(self._mirrored[:, None] > 0, actions.unflatten(1, (2, 2)).flip(2).flatten(1), actions)
        flips = (self._mirrored > 0) & ((actions[:, 0] == SHORT) | (actions[:, 0] == LONG))
        actions[:, 0] = torch.where(flips, SHORT + LONG - actions[:, 0], actions[:, 0])
        return actions


def logged_env(factory: EnvFactory, num_envs: int, device: torch.device) -> LoggedActions:
    """Returns an environment that follows the configured logs, on the training events that all of them cover."""
    market, paths, train = factory.market, factory.config.offline.logs, factory.split.train
    logs = [
        read_log(Path(path).expanduser(), market, factory.split.test.start, factory.observer.actions) for path in paths
    ]
    covered = train.start + np.flatnonzero(np.all([codes[train] >= 0 for codes in logs], 0))
    if len(covered) < MIN_DECISIONS * factory.observer.decide_every:
        raise LeadlineError(
            f"{', '.join(paths)}: only {len(covered):,} events of the training part, which runs from "
            f"{iso(market.ts[train.start])} to {iso(market.ts[train.stop - 1])}, are logged."
        )
    if len(logs) > num_envs:
        raise LeadlineError(f"Each of the {len(logs)} logs needs an environment. Raise agent.lanes.")
    note(f"The logs cover {len(covered):,} of the training part's {train.stop - train.start:,} events.")
    return LoggedActions(factory.training_env(num_envs, device, part=slice(covered[0], covered[-1] + 1)), logs)
