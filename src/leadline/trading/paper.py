"""Paper trading: the backtest's account, fed one live update at a time."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from leadline.data.clock import MIN_EPOCH_COUNT
from leadline.data.grid import is_plausible_tick
from leadline.data.market import (
    ASK_PX,
    BID_PX,
    CLOSE,
    LEVELS,
    NANO,
    VOLUME,
    Instrument,
    Ints,
    Market,
    iso,
    no_matches,
    require_market,
)
from leadline.features.extra import checked_values, extra_of, require_extra_features
from leadline.runs.settings import override
from leadline.runtime.messages import LeadlineError, warn, warn_all
from leadline.trading import notices
from leadline.trading.builtin_strategies import choose_rule
from leadline.trading.config import BacktestConfig, unused_settings, with_default_equity
from leadline.trading.contract import require_tick
from leadline.trading.live_events import Event, PaperEventBuilder
from leadline.trading.paper_state import PaperState, decode_state, encode_state, fill_records, records_to_json
from leadline.trading.paper_steps import Step, step_of
from leadline.trading.quantities import lots_text
from leadline.trading.simulator import structs
from leadline.trading.simulator.exchange_view import (
    UNKNOWN_VOLUME,
    simulated_outages,
    simulated_prints,
    simulated_values,
    trade_prints,
)
from leadline.trading.simulator.replay import (
    Accounts,
    Chunk,
    CpuEngine,
    SimOptions,
)
from leadline.trading.simulator.structs import NEVER, ParamsBuilder, Records
from leadline.trading.trained_models import (
    UNKNOWN_TICK,
    TradingAgent,
    TrainedModel,
    is_tick_of_run,
    live_contract_of,
    live_gap_ns,
)

if TYPE_CHECKING:
    from leadline.forecast.provenance import Provenance
    from leadline.forecast.signal import Signal

_Prints = tuple[Records, Ints]  # as from `simulated_prints`
_NO_PRINTS: _Prints = np.zeros(0, structs.PRINT), no_matches()
_SIDES = "bid_px", "bid_sz", "ask_px", "ask_sz"
_NO_ROWS = np.zeros(0, structs.JOURNAL_ROW)


class Paper:
    """A paper account, which trades live updates by the backtest's rules. `leadline.paper` opens one.

    Examples:
        >>> account = leadline.paper("runs/es", "taker", taker_fee=1.25)
        >>> orders, fills = account.step(ts, bid_px, bid_sz, ask_px, ask_sz, trades=[(4800.25, 3, "buy")])
    """

    def __init__(self, builder: ParamsBuilder, config: BacktestConfig, signals: list["Signal"], gap_ns: int) -> None:
        self._contract, self._strategy, self._config = builder.contract, builder.strategy, config
        self._builder, self._params = builder, builder.build(config)
        tick, lot = self._contract.tick_nanos / NANO, self._contract.lot_nanos / NANO
        self._is_bars = self._contract.kind == "bars"
        self._units = np.array([tick] * 4 + [lot]) if self._is_bars else np.repeat([tick, lot] * 2, LEVELS)
        self._runs, tick_nanos = [signal.model.provenance for signal in signals], self._contract.tick_nanos
        model_ticks = [run.tick_nanos if is_tick_of_run(tick_nanos, run) else tick_nanos for run in self._runs]
        self._signals = [signal.live(nanos / NANO, lot) for signal, nanos in zip(signals, model_ticks, strict=True)]
        self._extra = tuple(column for signal in signals for column in extra_of(signal.model.feature_set))
        self._ticks_per_model_tick = [nanos / tick_nanos for nanos in model_ticks]
        self._columns = sum(len(signal.keys) for signal in signals)
        members = self._columns if self._strategy == "ensemble" else 0
        self._accounts = Accounts(CpuEngine(), self._params, SimOptions(members, journal=True, records_orders=True))
        self._events = PaperEventBuilder(self._contract, gap_ns)
        for run in self._runs:
            self._read_like(run)
        self._warned: set[str] = set()
        self._warmed_up = False  # the streams go on from a warm-up, so the first event must not reset them
        self._sample_ns = max((run.sample_ns for run in self._runs), default=0)
        self._has_volume = False  # until a bar has some, the feed may give none
        self._identity: dict[str, object] = {
            **{name: getattr(self._contract, name) for name in ("kind", "tick_nanos", "lot_nanos", "multiplier")},
            "gap_ns": gap_ns,
            "horizons": [signal.keys for signal in signals],
        }

    def __repr__(self) -> str:
        return f"<Paper {self._strategy}: position {self.position:g}, net P&L {self.net_pnl:g}>"

    @cached_property
    def extra_features(self) -> tuple[str, ...]:
        """The names of your own features, in the order that `step` takes them as `features`."""
        return tuple(dict.fromkeys(column.name for column in self._extra))

    @property
    def status(self) -> str:
        """What the last call made of its update, such as `new`, `unchanged` or `crossed`."""
        return self._events.status

    @property
    def ts(self) -> int | None:
        """The time of the last usable update, or None before the first."""
        return self._events.last_ts if self._events.last_ts >= 0 else None

    @property
    def position(self) -> float:
        """The position at the exchange, in the instrument's units."""
        return float(self._contract.quantities(self._accounts.read()["exchange"]["position"])[0])

    @property
    def net_pnl(self) -> float:
        """The P&L after fees and funding, with the position marked at the last mid."""
        return float(structs.net_pnl(self._params, self._accounts.read(), self._contract)[0])

    @property
    def fees(self) -> float:
        """The fees paid so far."""
        return float(self._contract.money(structs.fees_paid(self._params, self._accounts.read(), self._contract))[0])

    @property
    def funding(self) -> float:
        """The funding paid so far. It is negative if more was received."""
        return float(self._contract.money(self._accounts.read()["exchange"]["funding"])[0])

    def step(
        self,
        ts: int,
        bid_px: ArrayLike,
        bid_sz: ArrayLike,
        ask_px: ArrayLike,
        ask_sz: ArrayLike,
        trades: Iterable[tuple[float, float, str | int | None] | tuple[float, float, str | int | None, int]]
        | None = (),
        features: ArrayLike | None = None,
    ) -> Step:
        """Trades one update of the book.

        Args:
            ts: When the update was received, in UTC nanoseconds.
            bid_px: The bid prices, best first.
            bid_sz: The size at each bid.
            ask_px: The ask prices, best first.
            ask_sz: The size at each ask.
            trades: The trades that led to this book, each as (price, size, aggressor): "buy", "sell" or None.
                One that was received before the book ends with that time, and fills no order that came after it.
            features: The latest value of each of `extra_features`, in that order, with NaN where none is known.

        Returns:
            The orders sent and the fills, both empty if the update was no event. `status` then says why.

        Examples:
            >>> orders, fills = account.step(ts, bid_px, bid_sz, ask_px, ask_sz, trades=[(4800.25, 3, "buy")])
        """
        if self._is_bars:
            raise LeadlineError("This account trades bars. Call step_bar.")
        events, sides = self._events.copy(), dict(zip(_SIDES, (bid_px, bid_sz, ask_px, ask_sz), strict=True))
        return self._trade(events, events.book(ts, sides, trades), features)

    def step_bar(
        self,
        ts: int,
        open: float,
        high: float,
        low: float,
        close: float,
        volume: float = 0,
        features: ArrayLike | None = None,
    ) -> Step:
        """Trades one finished bar.

        Args:
            ts: When the bar closed, in UTC nanoseconds.
            open: Its first price.
            high: Its highest price.
            low: Its lowest price.
            close: Its last price.
            volume: The quantity traded in it.
            features: The latest value of each of `extra_features`, in that order, with NaN where none is known.

        Returns:
            The orders sent and the fills, as from `step`.

        Examples:
            >>> bars = leadline.paper(strategy="momentum", bars=True, tick_size=0.25, lot_size=1, taker_fee=1.25)
            >>> orders, fills = bars.step_bar(ts, 4800.0, 4801.5, 4799.75, 4801.0, 1200)
        """
        if not self._is_bars:
            raise LeadlineError("This account trades a book. Call step.")
        events = self._events.copy()
        return self._trade(events, events.bar(ts, [open, high, low, close, volume]), features)

    def settle_funding(self, rate: float, mark_price: float | None = None) -> None:
        """Pays a perpetual's funding on the present position. Call it at each funding time.

        Args:
            rate: The share of its value that a long pays and a short gets, such as 0.0001.
            mark_price: The price that values the position. By default the last mid.

        Examples:
            >>> account.settle_funding(0.0001)
        """
        if not (isinstance(rate, Real) and abs(rate) < 1 and (mark_price is None or 0 < mark_price < np.inf)):
            raise LeadlineError("`rate` is a share such as 0.0001, and `mark_price` a price above 0.")
        accounts = self._accounts.records()[0]
        mark = accounts["last_mid"] if mark_price is None else 2 * mark_price * NANO / self._contract.tick_nanos
        paid = accounts["exchange"]["position"] * rate * np.abs(self._contract.lot_worth(mark))
        accounts["exchange"]["funding"] += paid
        accounts["local"]["paid"] += paid

    def end_segment(self, *, halted: bool = False) -> Step:
        """Ends every order and closes the position. Call it at a roll or at the day's end.

        Args:
            halted: Trading has already stopped, or updates were lost. The position is then held over the break.

        Returns:
            The cancels, and the fills that closed the position.

        Examples:
            >>> orders, fills = account.end_segment()
        """
        rows = self._close_segment(NEVER, is_foreseen=not halted)
        self._events.mark_break()
        self._warmed_up = False
        return step_of(rows, self._params, self._contract)

    def replay(self, market: Market) -> Step:
        """Steps through a market's events, and ends a segment at each of its breaks. Its last segment stays open.

        Args:
            market: The events, which must be later than any that the account has seen.

        Returns:
            All the orders and fills.

        Examples:
            >>> orders, fills = leadline.paper(model, "maker", maker_fee=0.5, taker_fee=1.25).replay(market)
        """
        self._require_tradable(market)
        self._read_like(market.instrument)
        steps, tick, lot, trades = [], market.tick_size, market.lot_size, market.tape
        closed, planned = simulated_outages(market), set(market.planned_breaks)
        outages = dict(zip(closed.event.tolist(), closed.ts.tolist(), strict=True))
        self._sample_ns = market.sample_ns
        self._has_volume |= market.kind == "bars" and market.has_volume
        trade_starts, breaks = np.searchsorted(trades.event, np.arange(len(market) + 1)), market.resets()
        prints, matched = simulated_prints(market, 0, len(market))
        print_starts = np.searchsorted(prints["event"], np.arange(len(market) + 1))
        prints["event"] = 0
        prints["size"] = np.rint(prints["size"] * (lots := market.instrument.lot_nanos / self._contract.lot_nanos))
        matched = np.column_stack([np.rint(matched[:, 0] * lots).astype(np.int64), matched[:, 1]])
        for index, ts in enumerate(market.ts):
            if index and breaks[index]:
                steps.append(self.end_segment(halted=int(ts) not in planned))
            elif index and self._is_bars and int(ts) in planned:
                steps.append(step_of(self._close_segment(NEVER, is_foreseen=True), self._params, self._contract))
            if index in outages:
                self._trade(
                    events := self._events.copy(), events.book(outages[index], dict.fromkeys(_SIDES, ()), ()), None
                )
            events = self._events.copy()
            if market.kind == "bars":
                event = events.bar(ts, list(market.values[index] * np.array([tick] * 4 + [lot])))
            else:
                rows = slice(trade_starts[index], trade_starts[index + 1])
                prices, sizes = trades.price_nanos[rows] / NANO, trades.size[rows] * lot
                book = simulated_values(market, slice(index, index + 1)).reshape(4, LEVELS) * ([[tick], [lot]] * 2)
                traded = zip(prices, sizes, trades.side[rows], ts - trades.lead_ns[rows], strict=True)
                event = events.book(ts, dict(zip(_SIDES, book, strict=True)), traded)
            features = [market.extra[name].values[index] for name in self.extra_features]
            steps.append(
                self._trade(events, event, features, (prints[print_starts[index] : print_starts[index + 1]], matched))
            )
        return Step([order for step in steps for order in step.orders], [fill for step in steps for fill in step.fills])

    def warm_up(self, market: Market) -> None:
        """Lets the forecaster see what came just before, without trading it.

        Args:
            market: The events up to now. Only its last segment is used.

        Examples:
            >>> leadline.paper(model, "taker", taker_fee=1.25).warm_up(earlier_today)
        """
        require_market(market)
        if self._events.last_event_ts >= 0:
            raise LeadlineError("The account is trading. Call warm_up() before the first step, or after end_segment().")
        for signal in self._signals:
            signal.stream.warm_up(market)
        self._warmed_up = True
        self._events.last_ts = max(self._events.last_ts, int(market.ts[-1]))

    def save_state(self) -> bytes:
        """Saves all that the account remembers.

        Returns:
            The state, for `restore_state` on an account that was opened alike.

        Examples:
            >>> Path("account.state").write_bytes(account.save_state())
        """
        accounts, orders, consumed = map(records_to_json, self._accounts.records())
        state = PaperState(
            identity={"terms": records_to_json(self._params), **self._identity},
            has_volume=self._has_volume,
            sample_ns=self._sample_ns,
            accounts=accounts,
            orders=orders,
            used=consumed,
            gate=self._events.state(),
            warm=self._warmed_up,
            streams=[base64.b64encode(signal.stream.save_state()).decode() for signal in self._signals],
        )
        return encode_state(state)

    def restore_state(self, state: bytes) -> None:
        """Goes on from a saved state. If it is refused, the account stays as it was.

        Args:
            state: What `save_state` gave on an account with the same run, strategy, instrument and settings.

        Examples:
            >>> account.restore_state(account.save_state())
        """
        saved = decode_state(state)
        params, identity = self._params.copy(), dict(saved["identity"])
        fill_records(params, identity.pop("terms"))
        # Where nothing else is asked for, the account goes on under the rules that it was saved under.
        risk, costs = self._config.risk, self._config.costs
        rules = set() if "enabled" in risk.model_fields_set else risk.rules_not_given
        is_open = {
            "volume_share": "volume_share" not in costs.model_fields_set,
            "order_level": "queue" not in costs.model_fields_set,
            "equity": self._contract.is_inverse and "equity" not in risk.model_fields_set,
        }
        expected = self._params.copy()
        for name in *rules, *filter(is_open.get, is_open):
            expected[name] = params[name]
        if identity != self._identity or params != expected:
            counts = {"strategy.size": "size", "risk.position_limit": "position_limit"}
            advice = "".join(
                f' It had {setting} = "{lots_text(count)}".'
                for setting, name in counts.items()
                if (count := params[name].item()) and count != expected[name]
            )
            raise LeadlineError(f"The state is from an account with another strategy, instrument or setting.{advice}")
        streams = [signal.stream for signal in self._signals]
        backups = [stream.save_state() for stream in streams]
        try:
            for stream, encoded in zip(streams, saved["streams"], strict=True):
                stream.restore_state(base64.b64decode(encoded))
        except LeadlineError as error:
            for stream, backup in zip(streams, backups, strict=True):
                stream.restore_state(backup)
            raise LeadlineError("The state is from an account with another run.") from error
        stored_records = saved["accounts"], saved["orders"], saved["used"]
        for records, stored in zip(self._accounts.records(), stored_records, strict=True):
            fill_records(records, stored)
        self._events.restore(saved["gate"])
        self._warmed_up, self._has_volume, self._params[:] = saved["warm"], saved["has_volume"], params
        self._sample_ns = saved["sample_ns"]
        settings = {f"risk.{name}": params[name].item() for name in rules}
        if settings.get("risk.position_limit"):
            settings["risk.position_limit"] = lots_text(settings["risk.position_limit"])
        self._config = override(self._config, settings)

    def _read_like(self, source: "Instrument | Provenance") -> None:
        """Forms events by the rules that a market, or a run's data, was read with."""
        self._events.keeps_repeats |= not source.has_sizes
        self._events.widen_locked_by |= source.widens_locked  # a tick

    def _require_tradable(self, market: Market) -> None:
        require_market(market)
        require_tick(market)
        if (market.kind == "bars") != self._is_bars:
            raise LeadlineError(
                f"This account trades {'bars' if self._is_bars else 'a book'}, and the market is not that."
            )
        if market.instrument.is_inverse and not (self._contract.is_inverse or self._config.costs.contract):
            raise LeadlineError(
                f'{market.symbol} is an inverse contract. Open the account with contract="inverse" and '
                f"multiplier={market.instrument.multiplier:g}."
            )
        for run in self._runs:
            run.check_quotes_alike(market)
        require_extra_features(market, self._extra)
        instrument, contract = market.instrument, self._contract
        needed = instrument.spread_ticks * instrument.tick_nanos // (contract.spread_ticks * contract.tick_nanos)
        if instrument.spread_ticks > 1 and self._config.costs.spread < needed:
            raise LeadlineError(
                f"{market.symbol} is held on a finer grid than it trades on. Set costs.spread={needed}."
            )

    def _trade(
        self, events: PaperEventBuilder, event: Event | None, features: ArrayLike | None, prints: _Prints | None = None
    ) -> Step:
        """`events` is a copy that has seen the update. It replaces the account's once nothing can refuse the update.

        A market's `prints` know more than an update's trades: funding, and which orders each trade filled.
        """
        if event is None:
            self._events = events
            return Step([], [])
        extra = dict(zip(self.extra_features, checked_values(features, self.extra_features), strict=True))
        if event.first and not self._accounts.read()["last_ts"][0]:
            values = event.values
            mid = 2 * values[CLOSE] if self._is_bars else values[BID_PX * LEVELS] + values[ASK_PX * LEVELS]
            least_spread = self._contract.tick_nanos * self._contract.spread_ticks
            is_free = not is_plausible_tick(least_spread, int(mid) * self._contract.tick_nanos / 2)
            if self._is_bars and is_free and not self._config.data.tick_size:  # not every run records its grid
                raise LeadlineError(UNKNOWN_TICK)
            config = with_default_equity(self._config, self._contract, int(mid))
            self._contract.require_margin(config.risk.equity, config.risk.margin, int(mid))
            self._params["equity"] = self._builder.build(config)["equity"]
        is_after_gap = event.first and self._events.last_event_ts >= 0
        closing = self._close_segment(event.ts, is_foreseen=False) if event.first else _NO_ROWS
        self._has_volume |= self._is_bars and bool(event.values[VOLUME])
        prints = prints or (trade_prints(event.trades, widens_locked=bool(self._events.widen_locked_by)), no_matches())
        rows = self._simulate(event, self._expected_moves(event, extra), prints)
        silent_since, self._events, self._warmed_up = self._events.last_ts, events, False
        if is_after_gap and self.position:
            warn(f"The position was held over the silence since {iso(silent_since)}. end_segment() closes one.")
        if "capped" not in self._warned and self._accounts.read()["counts"]["capped"][0]:
            self._warned.add("capped")
            warn(notices.size_was_capped(self._config.risk, self._contract))
        if "ts" not in self._warned and event.ts < MIN_EPOCH_COUNT["ns"]:
            self._warned.add("ts")
            warn(f"The paper account gets times in {iso(event.ts)[:4]}. `ts` counts nanoseconds.")
        return step_of(np.concatenate([closing, rows]), self._params, self._contract)

    def _expected_moves(self, event: Event, extra: Mapping[str, float]) -> NDArray[np.float32]:
        moves, values = [np.zeros(0, np.float32)], event.values * self._units
        size, side = event.trades.size * self._units[-1], event.trades.side
        for signal, scale in zip(self._signals, self._ticks_per_model_tick, strict=True):
            if event.first and not self._warmed_up:
                signal.stream.reset()
            features = [extra[name] for name in signal.stream.extra_features] or None
            if self._is_bars:
                first, high, low, close, volume = values
                p_up = signal.stream.step_bar(event.ts, first, high, low, close, volume, features=features)
            else:
                bid_px, bid_sz, ask_px, ask_sz = values.reshape(4, LEVELS)
                volumes = size[side > 0].sum(), size[side < 0].sum(), len(size)
                p_up = signal.stream.step(event.ts, bid_px, bid_sz, ask_px, ask_sz, *volumes, features=features)
            moves.append(signal.expected_moves(p_up) * np.float32(scale))
        return np.concatenate(moves)

    def _close_segment(self, next_ts: int, *, is_foreseen: bool) -> Records:
        if self._events.last_event_ts < 0:
            return _NO_ROWS
        return self._simulate(None, np.zeros(self._columns, np.float32), _NO_PRINTS, next_ts, is_foreseen)

    def _simulate(
        self,
        event: Event | None,
        moves: NDArray[np.float32],
        prints: _Prints,
        next_segment_ts: int = -1,
        is_foreseen: bool = False,
    ) -> Records:
        """Simulates the step from the segment's previous event, if any, to this one. Returns the journal's rows."""
        continues = not (event and event.first)
        rows = [(self._events.last_event_ts, self._events.last_values)] if continues else []
        if event:
            rows.append((event.ts, event.values.tolist()))
        values = np.array([values for _, values in rows])
        if self._is_bars and not self._has_volume:
            values[:, VOLUME] = UNKNOWN_VOLUME
        chunk = Chunk(
            ts=np.array([ts for ts, _ in rows]),
            values=values,
            prints=structs.as_words(prints[0]),
            matched=prints[1],
            moves=np.tile(moves, (len(rows), 1)),
            targets=np.zeros(0, np.int64),
            outage_ts=np.full(len(rows), event.outage_ts if event else NEVER),
            overlap=int(continues),
            first_event=0,
            tick_nanos=self._contract.tick_nanos,
            sample_ns=self._sample_ns,
            next_segment_ts=next_segment_ts,
            end_is_foreseen=is_foreseen,
        )
        (journal,) = self._accounts.advance(chunk)
        structs.require_no_overflow(self._accounts.records()[0])
        return journal


def open_paper(models: Sequence[TrainedModel], config: BacktestConfig, *, bars: bool) -> Paper:
    """Opens an account for the first run's instrument, or for the one that the settings describe."""
    forecasters = [model for model in models if not isinstance(model, TradingAgent)]
    if len(forecasters) < len(models):
        raise LeadlineError("A paper account takes a forecaster's run, not an agent's.")
    strategy = choose_rule(config, forecasters)
    contract, contract_notices = live_contract_of(config, forecasters, bars=bars)
    gap_ns = live_gap_ns(config, forecasters, contract.kind)
    signals, columns = strategy.signals([config.strategy.horizon])
    account = Paper(ParamsBuilder(strategy.name, contract, columns), config, signals, gap_ns)
    if not config.costs.states_a_fee:
        warn(notices.NO_FEES)
    warn_all(notices.about_settings(config, unused_settings(strategy.name, contract.kind, forecasts=bool(signals))))
    warn_all(contract_notices)
    return account
