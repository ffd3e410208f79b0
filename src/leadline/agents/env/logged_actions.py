"""Reading a log of actions, and following it in the environment.

A log holds no observations or rewards. They come from replaying it, under the learner's own features and costs.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from torch import Tensor

from leadline.agents.env.trading_env import BRANCHES, LONG, PLACE_VALUES, SHORT, TradingEnv
from leadline.agents.env.vector import Wrapper
from leadline.data.market import Ints, Market, iso
from leadline.runs import formats
from leadline.runtime.errors import LeadlineError
from leadline.runtime.files import parsing

_BRANCH_SIZES = np.array([len(choices) for choices in BRANCHES.values()])


def decode_actions(codes: Ints) -> Ints:
    """Returns each code's choice on every branch, along a new last axis."""
    actions: Ints = codes[..., None] // PLACE_VALUES % _BRANCH_SIZES
    return actions


def read_log(path: Path, market: Market, test_start: int) -> Ints:
    """Returns each event's action code, or -1 outside the log's span. A row holds from the last event of its time."""
    if not path.is_file():
        raise LeadlineError(f"{path}: no such log. `leadline agent log` writes one.")
    try:
        table = pq.read_table(path)
    except pa.ArrowException as error:
        raise LeadlineError(f"{path}: a log is a Parquet file, and this is none ({error}).") from error
    if missing := [name for name in ("ts", *BRANCHES) if name not in table.column_names]:
        raise LeadlineError(f"{path}: a log needs the column {missing[0]}. `leadline agent log` writes one.")
    ts, codes = _times(path, table["ts"]), np.zeros(len(table), np.int64)
    for (name, choices), place_value in zip(BRANCHES.items(), PLACE_VALUES, strict=True):
        try:
            choice = pc.index_in(table[name].cast(pa.string()), pa.array(choices)).fill_null(-1).to_numpy()
        except pa.ArrowException as error:
            raise LeadlineError(f"{path}: the column {name} must hold text.") from error
        if (choice < 0).any():
            row = int(choice.argmin())
            raise LeadlineError(
                f"{path}: row {row + 1:,}: {name} is {table[name][row]}, not one of {', '.join(choices)}."
            )
        codes += place_value * choice
    with parsing(path):
        defaults = {
            "format_version": formats.ACTION_LOG.version,
            "symbol": market.symbol,
            "last_ts": ts[-1],
            "tuned_until_ts": 0,
        }
        metadata = defaults | json.loads((table.schema.metadata or {}).get(b"leadline", "{}"))
    metadata = formats.ACTION_LOG.upgrade(metadata, path)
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


def _times(path: Path, column: pa.ChunkedArray) -> Ints:
    if pa.types.is_timestamp(column.type):
        column = column.cast(pa.timestamp("ns", column.type.tz)).cast(pa.int64())
    if not pa.types.is_integer(column.type) or column.null_count or not len(column):
        raise LeadlineError(
            f"{path}: ts must hold a timestamp, or nanoseconds since 1970, in each of one or more rows."
        )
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
        self._actions = torch.from_numpy(decode_actions(codes).astype(np.int8)).to(device)
        self._log = torch.arange(len(env.observation), device=device) % len(logs)
        self._row, self._mirrored = env.env_field("row"), env.env_field("mirrored")

    def scripted_actions(self) -> Tensor:
        actions = self._actions[self._log, self._row].long()
        flips = (self._mirrored > 0) & ((actions[:, 0] == SHORT) | (actions[:, 0] == LONG))
        actions[:, 0] = torch.where(flips, SHORT + LONG - actions[:, 0], actions[:, 0])
        return actions
