"""Paper trading: the backtest's account, fed one live update at a time."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from numbers import Real
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from leadline.data.market import NANO, Market, require_market
from leadline.native import _core
from leadline.runtime.messages import LeadlineError, warn, warn_all
from leadline.trading import notices, paper_state
from leadline.trading.builtin_strategies import RuleStrategy, choose_strategy
from leadline.trading.config import NEEDS_A_LIMIT, BacktestConfig, unused_settings
from leadline.trading.own_strategy.program import FunctionStrategy, Program
from leadline.trading.paper_engine import PaperEngine
from leadline.trading.paper_replay import replay_steps
from leadline.trading.paper_steps import Step
from leadline.trading.simulator import structs
from leadline.trading.simulator.structs import ParamsBuilder
from leadline.trading.trained_models import TradingAgent, TrainedModel, live_contract_of, live_gap_ns


class Paper:
    """A paper account, which trades live updates by the backtest's rules. `leadline.paper` opens one.

    Examples:
        >>> account = leadline.paper("runs/es", "taker", taker_fee=1.25)
        >>> orders, fills = account.step(ts, bid_px, bid_sz, ask_px, ask_sz, trades=[(4800.25, 3, "buy")])
    """

    def __init__(self, engine: PaperEngine) -> None:
        self._engine, self._contract, self._accounts, self._params = (
            engine,
            engine.contract,
            engine.accounts,
            engine.params,
        )

    def __repr__(self) -> str:
        return f"<Paper {self._engine.strategy}: position {self.position:g}, net P&L {self.net_pnl:g}>"

    @property
    def extra_features(self) -> tuple[str, ...]:
        """The names of your own features, in the order that `step` takes them as `features`."""
        return self._engine.extra_features

    @property
    def status(self) -> str:
        """What the last call made of its update, such as `new`, `unchanged` or `crossed`."""
        return _core.STATUSES[self._engine.native.status]

    @property
    def ts(self) -> int | None:
        """The time of the last usable update, or None before the first."""
        return last_ts if (last_ts := self._engine.native.events.last_ts) >= 0 else None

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
            features: The latest value of each of `extra_features`, in that order or by name. NaN is unknown.

        Returns:
            The orders sent and the fills, both empty if the update was no event. `status` then says why.

        Examples:
            >>> orders, fills = account.step(ts, bid_px, bid_sz, ask_px, ask_sz, trades=[(4800.25, 3, "buy")])
        """
        return self._engine.step(ts, bid_px, bid_sz, ask_px, ask_sz, trades, features)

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
            features: The latest value of each of `extra_features`, in that order or by name. NaN is unknown.

        Returns:
            The orders sent and the fills, as from `step`.

        Examples:
            >>> bars = leadline.paper(strategy="momentum", bars=True, tick_size=0.25, lot_size=1, taker_fee=1.25)
            >>> orders, fills = bars.step_bar(ts, 4800.0, 4801.5, 4799.75, 4801.0, 1200)
        """
        return self._engine.step_bar(ts, open, high, low, close, volume, features)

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
        return self._engine.end_segment(is_foreseen=not halted)

    def replay(self, market: Market) -> Step:
        """Steps through a market's events, and ends a segment at each of its breaks. Its last segment stays open.

        Args:
            market: The events, which must be later than any that the account has seen.

        Returns:
            All the orders and fills.

        Examples:
            >>> orders, fills = leadline.paper(model, "maker", maker_fee=0.5, taker_fee=1.25).replay(market)
        """
        steps = [step for step in replay_steps(self._engine, market) if step.orders or step.fills]
        return Step([order for step in steps for order in step.orders], [fill for step in steps for fill in step.fills])

    def warm_up(self, market: Market) -> None:
        """Lets the forecaster or the agent see what came just before, without trading it.

        Args:
            market: The events up to now. Only its last segment is used.

        Examples:
            >>> leadline.paper(model, "taker", taker_fee=1.25).warm_up(earlier_today)
        """
        require_market(market)
        if self._engine.native.events.last_event_ts >= 0:
            raise LeadlineError("The account is trading. Call warm_up() before the first step, or after end_segment().")
        self._engine.warm_up(market)

    def save_state(self) -> bytes:
        """Saves all that the account remembers.

        Returns:
            The state, for `restore_state` on an account that was opened alike.

        Examples:
            >>> Path("account.state").write_bytes(account.save_state())
        """
        return paper_state.save_state(self._engine)

    def restore_state(self, state: bytes, *, edited: bool = False) -> None:
        """Goes on from a saved state. If it is refused, the account stays as it was.

        Args:
            state: What `save_state` gave on an account with the same run, strategy, instrument and settings.
            edited: Lets your own strategy go on with other code or parameters. Its `state`, `slots` and `features`
                must be declared as before.

        Examples:
            >>> account.restore_state(account.save_state())
        """
        paper_state.restore_state(self._engine, state, edited=edited)


def open_paper(models: Sequence[TrainedModel], config: BacktestConfig, *, bars: bool) -> Paper:
    """Opens an account for the first run's instrument, or for the one that the settings describe."""
    data, program, agent = config.data, None, None
    grid = data.symbol, data.tick_size, data.lot_size
    models = [model if isinstance(model, TradingAgent) else model.for_live(*grid) for model in models]
    strategy = choose_strategy(config, models)
    contract, contract_notices = live_contract_of(config, models, bars=bars)
    if isinstance(strategy, FunctionStrategy):
        signals, builder = strategy.signals(), ParamsBuilder(strategy.name, contract)
        program = Program(strategy.definition, contract, sum(len(signal.keys) for signal in signals))
    elif isinstance(strategy, RuleStrategy):
        signals, columns = strategy.signals([config.strategy.horizon])
        builder = ParamsBuilder(strategy.name, contract, columns)
    else:
        if not config.risk.position_limit:
            raise LeadlineError(NEEDS_A_LIMIT)
        agent = cast(TradingAgent, models[0]).live()
        signals = [
            replace(signal, model=signal.model.for_live(agent.provenance.symbol, *grid[1:])) for signal in agent.signals
        ]
        builder = ParamsBuilder(strategy.name, contract, decide_every=agent.decide_every)
    account = Paper(PaperEngine(builder, config, signals, live_gap_ns(config, models, contract.kind), program, agent))
    if not config.costs.states_a_fee:
        warn(notices.NO_FEES)
    warn_all(notices.about_settings(config, unused_settings(strategy.name, contract.kind, forecasts=bool(signals))))
    warn_all(contract_notices)
    return account
