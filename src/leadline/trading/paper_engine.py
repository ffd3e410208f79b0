"""The native half of a paper account: wiring it to the streams and the strategy, and answering what it reports."""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from leadline.data.clock import MIN_EPOCH_COUNT
from leadline.data.grid import is_plausible_tick
from leadline.data.market import LATEST_NS, LEVELS, NANO, Instrument, Market, iso
from leadline.features.extra import WithExtra, checked_values, extra_of
from leadline.features.sets import FEATURE_SETS, standard_set
from leadline.native import _core
from leadline.runtime.messages import LeadlineError, warn
from leadline.trading import notices
from leadline.trading.config import BacktestConfig, with_default_equity
from leadline.trading.own_strategy.program import Program
from leadline.trading.paper_agent import AGENT_STATE, LiveAgent, weights_digest
from leadline.trading.paper_steps import Fill, Order, Step
from leadline.trading.simulator import structs
from leadline.trading.simulator.accounts import Accounts, CpuEngine, SimOptions
from leadline.trading.simulator.structs import ACCOUNT_PARAMS, NEVER, ParamsBuilder, Records
from leadline.trading.trained_models import UNKNOWN_TICK, is_tick_of_run

if TYPE_CHECKING:
    from leadline.forecast.provenance import Provenance
    from leadline.forecast.signal import Signal


class PaperEngine:
    """One account, its streams, and the native object that advances both."""

    def __init__(
        self,
        builder: ParamsBuilder,
        config: BacktestConfig,
        signals: Sequence["Signal"],
        gap_ns: int,
        program: Program | None,
        agent: LiveAgent | None = None,
    ) -> None:
        self.contract, self.strategy, self.config, self.program = builder.contract, builder.strategy, config, program
        self.runs = [agent.provenance] if agent else [signal.model.provenance for signal in signals]
        self.agent, self.agent_state, self._builder = agent, np.zeros(1, AGENT_STATE), builder
        self._rules_named: set[str] = set()
        self.extra = tuple(column for signal in signals for column in extra_of(signal.model.feature_set))
        self.extra += agent.extra if agent else ()
        contract, built_in = self.contract, FEATURE_SETS[self.contract.kind].names
        own = program.features if program else agent.features if agent else ()
        self.extra_features = tuple(
            dict.fromkeys([*(column.name for column in self.extra), *(name for name in own if name not in built_in)])
        )
        self._own_places = [
            self.extra_features.index(n) if n in self.extra_features else ~built_in.index(n) for n in own
        ]
        # The earliest version that has them all, so that a saved state of its feed keeps its size.
        first = standard_set(contract.kind, 1)
        self._feed_features = first if ~min(self._own_places, default=0) < len(first) else FEATURE_SETS[contract.kind]
        columns = sum(signal.width for signal in signals)
        members = columns if self.strategy == "ensemble" else 0
        self.built_params = builder.build(config)
        self.accounts = Accounts(CpuEngine(), self.built_params, SimOptions(members, program=program))
        self.params: Records = self.accounts.arrays()["params"].view(ACCOUNT_PARAMS)[
            :, 0
        ]  # as the native code has them
        self.native = self._new_native(gap_ns, columns)
        if agent:
            self._connect_agent(agent, np.zeros(columns + len(own)))
        self.native.sample_ns = max((run.sample_ns for run in self.runs), default=0)
        self.step, self.step_bar = self._guarded(self.native.step), self._guarded(self.native.step_bar)
        self.streams = [self._open_stream(signal) for signal in signals]
        self.feed: _core.Feed | None = None  # of the built-in features that a user's function or an agent reads
        self._connect_feed()
        for run in self.runs:
            self.read_like(run)
        self.identity: dict[str, object] = {
            **{name: getattr(contract, name) for name in ("kind", "tick_nanos", "lot_nanos", "multiplier")},
            "gap_ns": gap_ns,
            "horizons": [signal.keys for signal in signals],
        }
        if program:
            self.identity["strategy"] = program.identity(self.built_params)
        if agent:
            self.identity["agent"] = weights_digest(agent)

    def read_like(self, source: "Instrument | Provenance") -> None:
        """Forms events by the rules that a market, or a run's data, was read with."""
        events = self.native.events
        events.widen_locked_by |= source.widens_locked  # a tick
        if not (source.has_sizes or events.keeps_repeats):
            events.keeps_repeats = True
            self._connect_feed()

    def warm_up(self, market: Market) -> None:
        for stream in self.streams:
            stream.warm_up(market)
        if self.feed:
            from leadline.forecast.live.stream import replay_feed

            self.read_like(market.instrument)
            deque(replay_feed(self.feed, WithExtra(self._feed_features, ()), market), maxlen=0)
        if self.agent:
            self.agent.warm_up(self.agent_state[0], market)
        self.native.is_warm = True
        self.native.events.last_ts = max(self.native.events.last_ts, int(market.ts[-1]))

    def end_segment(self, *, is_foreseen: bool) -> Step:
        step: Step = self.native.close_segment(is_foreseen)
        self.native.events.mark_break()
        self.native.is_warm = False
        return step

    def _new_native(self, gap_ns: int, columns: int) -> _core.PaperEngine:
        contract, arrays = self.contract, self.accounts.arrays()
        if program := self.program:
            self._python = python = program.interpreter()
            arrays |= {"layout": structs.as_words(program.layout)[0], "interrupted": python.interrupted}
            arrays |= {"user_rows": np.zeros((2, program.layout["inputs"][0])), "python_address": python.address}
            arrays |= {"compiled_address": program.address if program.compiles else 0}
            arrays |= {"python_from": NEVER if program.compiles else 0}
        terms = {
            **{name: getattr(contract, name) for name in ("tick_nanos", "lot_nanos", "cash_unit")},
            **{"is_bars": contract.kind == "bars", "max_ticks": contract.most_ticks, "gap_ns": gap_ns},
            **{
                "money_scale": 10.0**contract.money_digits,
                "earliest_ts": MIN_EPOCH_COUNT["ns"],
                "latest_ns": LATEST_NS,
            },
            **{"columns": columns, "features": self.extra_features, "Step": Step, "Order": Order, "Fill": Fill},
            **{"order_types": structs.ORDER_TYPES, "liquidities": structs.LIQUIDITY, "reasons": structs.REASONS},
        }
        engine = weakref.proxy(self)  # Python's collector cannot see a circle that passes through the native object
        return _core.PaperEngine(arrays, terms, lambda what, value: engine._answer(what, value))

    def _guarded(self, step: Callable[..., Step]) -> Callable[..., Step]:
        if not self.program or self.program.compiles:
            return step
        running = self._python.running

        def in_plain_python(*update: Any) -> Step:
            with running():
                return step(*update)

        return in_plain_python

    def _tick_nanos_of(self, run: "Provenance") -> int:
        """Returns the tick that a run's features count in."""
        return run.tick_nanos if is_tick_of_run(self.contract.tick_nanos, run) else self.contract.tick_nanos

    def _connect_agent(self, agent: LiveAgent, inputs: NDArray[np.float64]) -> None:
        state = self.agent_state[0]
        agent.start(state, self.params, self._tick_nanos_of(agent.provenance) / self.contract.tick_nanos)
        self.native.set_agent(self.agent_state.view(np.float64), inputs, lambda: agent.act(state, inputs))

    def _open_stream(self, signal: "Signal") -> Any:
        tick_nanos, model_nanos = self.contract.tick_nanos, self._tick_nanos_of(signal.model.provenance)
        stream = signal.model.stream(tick_size=model_nanos / NANO, lot_size=self.contract.lot_nanos / NANO)
        places = list(map(self.extra_features.index, stream.extra_features))
        self.native.add_signal(stream, signal.horizon_indices, places, model_nanos / tick_nanos, signal.outputs)
        return stream

    def _connect_feed(self) -> None:
        if min(self._own_places, default=0) < 0:
            contract, events = self.contract, self.native.events
            tick_nanos = self._tick_nanos_of(self.agent.provenance) if self.agent else contract.tick_nanos
            units = tick_nanos / NANO, contract.lot_nanos / NANO, events.gap_ns
            self.feed = _core.Feed(len(self._feed_features), *units, LEVELS, 0, False, not events.keeps_repeats)
        if self.program or self.agent:
            self.native.set_user_features(self._own_places, self.feed)

    def _answer(self, what: str, value: int) -> None:
        """`value` is a time, or for the first event its mid in half ticks."""
        match what:
            case "first":
                self._open_account(value)
            case "bad features":
                checked_values([np.inf], self.extra_features)
            case "failed":
                self._raise_mistake(value)
            case "overflowed":
                raise LeadlineError(structs.OVERFLOW)
            case "held":
                warn(f"The position was held over the silence since {iso(value)}. end_segment() closes one.")
            case "cut":
                counts = self.accounts.records()[0]["counts"].flat[0]
                for cut in notices.cuts_by_rule(counts, self.config.risk, self.contract):
                    if cut.rule not in self._rules_named:
                        self._rules_named.add(cut.rule)
                        warn(f"{cut.rule} cut the size. {cut.advice}")
            case "early":
                warn(f"The paper account gets times in {iso(value)[:4]}. `ts` counts nanoseconds.")
            case "dropped":
                warn("So many orders are in flight that a market or IOC order was not sent. More `slots=` give room.")

    def _open_account(self, mid_half_ticks: int) -> None:
        contract = self.contract
        is_free = not is_plausible_tick(
            contract.tick_nanos * contract.spread_ticks, mid_half_ticks * contract.tick_nanos / 2
        )
        if contract.kind == "bars" and is_free and not self.config.data.tick_size:  # not every run records its grid
            raise LeadlineError(UNKNOWN_TICK)
        config = with_default_equity(self.config, contract, mid_half_ticks)
        contract.require_margin(config.risk.equity, config.risk.margin, mid_half_ticks)
        self.params["equity"] = self._builder.build(config)["equity"]

    def _raise_mistake(self, ts: int) -> None:
        assert self.program
        if self.program.compiles:
            with self._python.running():
                self.native.repeat_in_python()
        error, self._python.error, self._python.interrupted[0] = self._python.error, None, False
        if not isinstance(error, Exception | None):
            raise error
        raise LeadlineError(self.program.mistake(error, ts, self.built_params)) from error
