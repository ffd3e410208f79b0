"""Paper trading: the backtest's account, fed one live update at a time."""

import base64
import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from leadline.data.clock import MIN_EPOCH_COUNT
from leadline.data.market import LEVELS, NANO, Market, iso, require_market
from leadline.runtime.errors import LeadlineError, warn
from leadline.trading.config import BacktestConfig
from leadline.trading.contract import require_linear
from leadline.trading.gate import Event, Gate
from leadline.trading.notices import capped_notice
from leadline.trading.run import fills_table
from leadline.trading.saved import as_plain, from_plain
from leadline.trading.simulator.accounts import STATE_TYPES, Accounts, Chunk, CpuEngine, SimOptions
from leadline.trading.simulator.params import ParamsBuilder, fees_paid, fill_fees, net_pnl, require_no_overflow
from leadline.trading.simulator.structs import (
    ACCOUNT,
    CANCEL_SENT,
    FILL,
    JOURNAL_ROW,
    NEVER,
    ORDER_TYPES,
    REASONS,
    Records,
)

if TYPE_CHECKING:
    from leadline.trading.forecasts import Signal

_STATE_VERSION = 1
_NO_TRADES = np.zeros((0, 3), np.int64)


class Order(NamedTuple):
    ts: int
    action: str  # new or cancel
    order: int
    side: str
    qty: float
    type: str
    price: float | None
    reason: str


class Fill(NamedTuple):
    ts: int
    side: str
    price: float
    qty: float
    fee: float
    liquidity: str
    order: int
    reason: str


class Step(NamedTuple):
    orders: list[Order]
    fills: list[Fill]


class Paper:
    """What `leadline.paper` returns. docs/paper.md says what each kind of update gives.

    account = leadline.paper("runs/es", "taker", taker_fee=1.25)
    orders, fills = account.step(ts, bid_px, bid_sz, ask_px, ask_sz, trades=[(4800.25, 3, "buy")])
    """

    def __init__(self, setup: ParamsBuilder, config: BacktestConfig, signals: Sequence["Signal"], gap_ns: int) -> None:
        contract = setup.contract
        self._setup, self._risk, self._terms = setup, config.risk, setup.terms(config)
        sizes = {"tick_size": contract.tick_nanos / NANO, "lot_size": contract.lot_nanos / NANO}
        self._streams = [(own.model.stream(**sizes), own.places, own.ticks_per_lean()) for own in signals]
        self._columns = sum(len(own.keys) for own in signals)
        team = SimOptions(members=self._columns * (setup.strategy == "ensemble"), journal=True, keeps_orders=True)
        self._accounts, self._gate = Accounts(CpuEngine(), self._terms, team), Gate(contract, gap_ns)
        self._units = np.repeat([sizes["tick_size"], sizes["lot_size"]] * 2, LEVELS)
        if contract.kind == "bars":
            self._units = np.array([sizes["tick_size"]] * 4 + [sizes["lot_size"]])
        self._linear = config.costs.linear
        self._warned: set[str] = set()
        self._warm = False  # the streams go on from a warm-up, so the first event must not reset them
        self._identity = {
            "terms": as_plain(self._terms),
            **asdict(contract),
            "gap_ns": gap_ns,
            "horizons": [own.keys for own in signals],
        }

    def __repr__(self) -> str:
        return f"<Paper {self._setup.strategy}: position {self.position:g}, net P&L {self.net_pnl:g}>"

    @property
    def status(self) -> str:
        """What the last call made of its update, such as "new", "unchanged" or "crossed"."""
        return self._gate.status

    @property
    def ts(self) -> int | None:
        """The time of the last usable update."""
        return self._gate.last_ts if self._gate.last_ts >= 0 else None

    @property
    def position(self) -> float:
        return float(self._setup.contract.quantities(self._accounts.read()["ledger"]["position"])[0])

    @property
    def net_pnl(self) -> float:
        """After fees, with the position marked at the last mid."""
        return float(net_pnl(self._terms, self._accounts.read(), self._setup.contract)[0])

    @property
    def fees(self) -> float:
        return float(self._setup.contract.money(fees_paid(self._terms, self._accounts.read()))[0])

    def step(
        self, ts: int, bid_px: ArrayLike, bid_sz: ArrayLike, ask_px: ArrayLike, ask_sz: ArrayLike, trades: Any = ()
    ) -> Step:
        """Take one book, best level first, and the trades that led to it, each as (price, size, aggressor)."""
        if self._setup.contract.kind != "book":
            raise LeadlineError("This account trades bars. Call step_bar.")
        gate, sides = replace(self._gate), {"bid_px": bid_px, "bid_sz": bid_sz, "ask_px": ask_px, "ask_sz": ask_sz}
        return self._take(gate, gate.book(ts, sides, trades))

    def step_bar(self, ts: int, open: float, high: float, low: float, close: float, volume: float = 0) -> Step:
        """As `step`, for a bar that closed at `ts`."""
        if self._setup.contract.kind != "bars":
            raise LeadlineError("This account trades a book. Call step.")
        gate = replace(self._gate)
        return self._take(gate, gate.bar(ts, [open, high, low, close, volume]))

    def end_segment(self) -> Step:
        """Call it at a halt, a roll, lost updates or the day's end. Orders end, and the position is closed."""
        rows = self._close(NEVER)
        self._gate.note_break()
        self._warm = False
        return self._step(rows)

    def replay(self, market: Market) -> Step:
        """Step through a market's events, and end a segment at each of its breaks. Its last segment stays open."""
        require_market(market)
        if not self._linear:
            require_linear(market.symbol, market.venue)
        steps, tick, lot, trades = [], market.tick_size, market.lot_size, market.trades
        outages = dict(zip(market.outages.event.tolist(), market.outages.ts.tolist(), strict=True))
        starts, breaks = np.searchsorted(trades.event, np.arange(len(market) + 1)), market.resets()
        for event, (ts, values) in enumerate(zip(market.ts, market.values, strict=True)):
            if event and breaks[event]:
                steps.append(self.end_segment())
            if market.kind == "bars":
                steps.append(self.step_bar(ts, *values * np.array([tick] * 4 + [lot])))
                continue
            if event in outages:
                self.step(outages[event], [], [], [], [])
            own = slice(starts[event], starts[event + 1])
            prints = zip(trades.price_nanos[own] / NANO, trades.size[own] * lot, trades.side[own], strict=True)
            bid_px, bid_sz, ask_px, ask_sz = values * np.array([[tick], [lot], [tick], [lot]])
            steps.append(self.step(ts, bid_px, bid_sz, ask_px, ask_sz, prints))
        return Step([own for step in steps for own in step.orders], [own for step in steps for own in step.fills])

    def warm_up(self, market: Market) -> None:
        """Let the forecaster see what came just before, without trading it."""
        require_market(market)
        if self._gate.last_event_ts >= 0:
            raise LeadlineError("The account is trading. Call warm_up() before the first step, or after end_segment().")
        for stream, _, _ in self._streams:
            stream.warm_up(market)
        self._warm, self._gate.last_ts = True, max(self._gate.last_ts, int(market.ts[-1]))

    def save_state(self) -> bytes:
        """All that the account remembers, for `restore_state` on one that was made alike."""
        body = {
            "identity": self._identity,
            **{name: as_plain(self._accounts.state[name].view(kind)) for name, kind in STATE_TYPES.items()},
            "gate": {name: value for name, value in vars(self._gate).items() if name not in ("contract", "gap_ns")},
            "warm": self._warm,
            "streams": [base64.b64encode(stream.save_state()).decode() for stream, _, _ in self._streams],
        }
        return json.dumps({"format_version": _STATE_VERSION, "sha256": _digest(body), "paper": body}).encode()

    def restore_state(self, state: bytes) -> None:
        """Go on from a saved state. If it is refused, the account stays as it was."""
        try:
            stored = json.loads(state)
            if (version := stored["format_version"]) == _STATE_VERSION and _digest(stored["paper"]) != stored["sha256"]:
                raise ValueError
        except (ValueError, TypeError, LookupError) as error:
            raise LeadlineError("The state is damaged, or is not what a paper account's save_state() gave.") from error
        if version != _STATE_VERSION:
            raise LeadlineError(f"The state has format version {version}, which is not known here. Upgrade Leadline.")
        body = stored["paper"]
        if body["identity"] != self._identity:
            raise LeadlineError("The state is from an account with another strategy, instrument or setting.")
        streams = [stream for stream, _, _ in self._streams]
        before = [stream.save_state() for stream in streams]
        try:
            for stream, own in zip(streams, body["streams"], strict=True):
                stream.restore_state(base64.b64decode(own))
        except LeadlineError as error:
            for stream, earlier in zip(streams, before, strict=True):
                stream.restore_state(earlier)
            raise LeadlineError("The state is from an account with another run.") from error
        for name, kind in STATE_TYPES.items():
            from_plain(self._accounts.state[name].view(kind), body[name])
        self._gate, self._warm = replace(self._gate, **body["gate"]), body["warm"]

    def _take(self, gate: Gate, event: Event | None) -> Step:
        """`gate` has seen the update, and becomes the account's own once nothing can refuse it any more."""
        if event is None:
            self._gate = gate
            return Step([], [])
        if event.first and not self._accounts.read()["last_ts"][0]:
            mid = 2 * event.values[3] if len(event.values) == 5 else event.values[0] + event.values[2 * LEVELS]
            self._setup.contract.require_margin(self._risk, int(mid))
        closing = self._close(event.ts) if event.first else np.zeros(0, JOURNAL_ROW)
        rows = self._advance([] if event.first else [self._gate.last_values], event, self._moves(event), -1)
        self._gate, self._warm, before = gate, False, self._gate
        if (closing["entry"] == FILL).any():
            warn(
                f"After the silence since {iso(before.last_ts)}, the position was closed on the last book, as in a "
                "backtest. If that was an outage, a real account would have held it throughout."
            )
        if "capped" not in self._warned and self._accounts.read()["counts"]["capped"][0]:
            self._warned.add("capped")
            warn(capped_notice(self._risk, self._setup.contract))
        if "ts" not in self._warned and event.ts < MIN_EPOCH_COUNT["ns"]:
            self._warned.add("ts")
            warn(f"The paper account gets times in {iso(event.ts)[:4]}. `ts` counts nanoseconds.")
        return self._step(np.concatenate([closing, rows]))

    def _moves(self, event: Event) -> Any:
        moves, values = [np.zeros(0, np.float32)], event.values * self._units
        size, side = event.trades[:, 1] * self._units[-1], event.trades[:, 2]
        for stream, places, ticks_per_lean in self._streams:
            if event.first and not self._warm:
                stream.reset()
            if len(values) == 5:
                p_up = stream.step_bar(event.ts, *values)
            else:
                traded = size[side > 0].sum(), size[side < 0].sum(), len(size)
                bid_px, bid_sz, ask_px, ask_sz = values.reshape(4, LEVELS)
                p_up = stream.step(event.ts, bid_px, bid_sz, ask_px, ask_sz, *traded)
            moves.append((stream.p_move * (2 * p_up - 1))[places] * ticks_per_lean)
        return np.concatenate(moves)

    def _close(self, next_ts: int) -> Records:
        if self._gate.last_event_ts < 0:
            return np.zeros(0, JOURNAL_ROW)
        return self._advance([self._gate.last_values], None, np.zeros(self._columns, np.float32), next_ts)

    def _advance(self, last: list[list[int]], event: Event | None, moves: Any, next_segment_ts: int) -> Records:
        ts, values = [self._gate.last_event_ts] * len(last), list(last)
        if event:
            ts, values = [*ts, event.ts], [*values, event.values.tolist()]
        price, size, side = (event.trades if event else _NO_TRADES).T
        stretch = Chunk(
            np.array(ts),
            np.array(values),
            np.zeros(len(price), np.int64),
            price,
            size,
            side.astype(np.int8),
            np.tile(moves, (len(ts), 1)),
            np.zeros(0, np.int64),
            np.full(len(ts), event.lapse_ts if event else NEVER),
            len(last),
            0,
            self._setup.contract.tick_nanos,
            next_segment_ts,
        )
        (rows,) = self._accounts.advance(stretch)
        require_no_overflow(self._accounts.state["accounts"].view(ACCOUNT))
        return rows

    def _step(self, rows: Records) -> Step:
        if not len(rows):
            return Step([], [])
        contract, fills = self._setup.contract, rows[rows["entry"] == FILL]
        orders = [
            Order(
                int(row["ts"]),
                "cancel" if row["entry"] == CANCEL_SENT else "new",
                int(row["order"]),
                "buy" if row["side"] > 0 else "sell",
                float(contract.quantities(row["lots"])),
                ORDER_TYPES[row["how"]],
                None if ORDER_TYPES[row["how"]] == "market" else float(contract.prices(row["price"])),
                REASONS[row["reason"]],
            )
            for row in rows[rows["entry"] != FILL]
        ]
        table = fills_table(fills, fill_fees(self._terms, fills), self._setup).to_pylist() if len(fills) else []
        return Step(orders, [Fill(**row) for row in table])


def _digest(body: Any) -> str:
    return hashlib.sha256(json.dumps(body).encode()).hexdigest()
