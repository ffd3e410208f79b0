"""A user's function as a `Strategy`: gathering what it reads, and running it as a `UserProgram`."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from leadline.data.io.file_names import listed
from leadline.data.market import LEVELS, NANO, Float32Array, Market, iso
from leadline.features.extra import FORECAST_PREFIX
from leadline.features.leaks import agent_leak_notices, leak_notices
from leadline.features.sets import FEATURE_SETS, compute_features
from leadline.forecast.provenance import Provenance
from leadline.forecast.tables import expected_moves_of
from leadline.runtime.installation import require_extra
from leadline.runtime.messages import LeadlineError
from leadline.runtime.threads import core_count
from leadline.trading.contract import Contract
from leadline.trading.own_strategy.definition import UserStrategy
from leadline.trading.own_strategy.interpreter import Interpreter
from leadline.trading.own_strategy.mistakes import run_mistake
from leadline.trading.own_strategy.source import Source
from leadline.trading.simulator.accounts import SimOptions
from leadline.trading.simulator.replay import ReplayInputs
from leadline.trading.simulator.structs import USER_LAYOUT, ParamsBuilder, Records
from leadline.trading.strategy import Simulation, StrategySetup

if TYPE_CHECKING:
    from leadline.forecast.forecaster import Forecaster
    from leadline.forecast.signal import Signal


class Program:
    """The function for one contract and one number of horizons. It is compiled when first needed."""

    def __init__(self, strategy: UserStrategy, contract: Contract, horizons: int) -> None:
        self._strategy, self._source, self._kind = strategy, Source(strategy), contract.kind
        self.compiles, self.sha256, self.initial_state = strategy.compiles, strategy.sha256, strategy.initial_state
        self.features = strategy.features
        values = 4 * LEVELS if contract.kind == "book" else 5
        fields = {
            "slots": strategy.slots,
            "horizons": horizons,
            "features": len(strategy.features),
            "inputs": (inputs := 2 + 2 * horizons + len(strategy.features)),
            "row_width": 1 + values + inputs,
            "reads_sizes": bool({"bid_sz", "ask_sz"} & self._source.names) or not strategy.compiles,
            "param_words": strategy.params_dtype.itemsize // 8,
            "state_words": strategy.initial_state.itemsize // 8,
            "reads_queue": "queue_ahead" in self._source.names or not strategy.compiles,
            "tick_nanos": contract.tick_nanos,
            "lot_nanos": contract.lot_nanos,
            "tick_size": contract.tick_nanos / NANO,
            "lot_size": contract.lot_nanos / NANO,
            "ticks_per_unit": NANO / contract.tick_nanos,
            "lots_per_unit": NANO / contract.lot_nanos,
            "cash_unit": contract.cash_unit,
            "max_ticks": contract.most_ticks,
        }
        self.layout = np.array([tuple(fields[name] for name in USER_LAYOUT.names or ())], USER_LAYOUT)

    @cached_property
    def address(self) -> int:
        from leadline.trading.own_strategy.compiler import compile_for_cpu

        return compile_for_cpu(self._strategy, self._source, self._kind)

    @cached_property
    def key(self) -> str:
        from leadline.trading.own_strategy.compiler import code_key

        return code_key(self._strategy, self._source, self._kind)

    def device_code(self, capability: tuple[int, int]) -> bytes:
        from leadline.trading.own_strategy.compiler import compile_for_gpu

        _ = self.address  # what compiles nowhere gets the CPU's message, and its further checks
        return compile_for_gpu(self._strategy, self._source, self._kind, capability)

    def interpreter(self) -> Interpreter:
        """Without compiling, the function keeps its own globals, as a debugger expects."""
        function = self._source.function if self.compiles else self._strategy.py_func
        return Interpreter(self._strategy, function, self._kind, self.layout)

    def identity(self, params: Records) -> dict[str, object]:
        """Returns what must be the same for a saved state to be this strategy's."""
        values = {name: params[f"own.{name}"].item() for name in self._strategy.defaults}
        state = [
            [name, self.initial_state[name].dtype.kind, *self.initial_state[name].shape[1:]]
            for name in self.initial_state.dtype.names or ()
        ]
        return {
            "sha256": self.sha256,
            "params": values,
            "state": state,
            "slots": self._strategy.slots,
            "features": [*self.features],
        }

    def mistake(self, error: Exception | None, ts: int, params: Records) -> str:
        cause = (
            f"{self._strategy.name} raised an exception that plain Python does not. Look for an index out of range, a "
            "division by zero, or a whole number that overflows 64 bits."
        )
        if error:
            cause = run_mistake(error, self._source.functions, self._kind)
        if isinstance(error, IndexError) and self._source.reads_forecasts and not self.layout["horizons"][0]:
            cause += " It reads forecasts, and has none: give it a run with --run, or --forecasts."
        values = ", ".join(f"{name}={params[f'own.{name}'].item():g}" for name in self._strategy.defaults)
        return f"{cause} That was at {iso(ts)}{f', with {values}' if values else ''}."


@dataclass(frozen=True)
class FunctionStrategy:
    """A user's function, with the run or the table whose forecasts it reads, if any."""

    definition: UserStrategy
    forecasters: Sequence["Forecaster"] = ()
    reads_table: bool = False

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def provenance(self) -> list[Provenance]:
        return [model.provenance for model in self.forecasters]

    def signals(self) -> list["Signal"]:
        """Returns the run's expected moves and `p_up` at every horizon, or nothing."""
        if len(self.forecasters) > 1:
            raise LeadlineError(f"{self.name} takes one run. `leadline blend` makes several into one.")
        if not self.forecasters:
            return []
        from leadline.forecast.signal import Signal

        return [Signal(model, list(map(str, model.horizons)), outputs=2) for model in self.forecasters]

    def prepare(self, setup: StrategySetup) -> Simulation:
        market, names, first = setup.market, self.definition.features, 0
        features, horizons, forecasts = _feature_columns(market, names), list[str](), None
        notices = agent_leak_notices(market, [name for name in names if name in market.extra])
        if self.reads_table:
            horizons, forecasts = _table_forecasts(market, needs_p_up="p_up" in Source(self.definition).names)
        signals = self.signals()
        program = Program(self.definition, setup.contract, len(horizons := signals[0].keys if signals else horizons))
        if program.compiles:
            _ = program.address  # before the forecasts, so that a typing error shows at once
        if signals:
            from leadline.forecast.signal_columns import expected_moves

            forecasts = expected_moves(signals, market, first := setup.first_event, core_count()).cpu().numpy()
            notices += leak_notices(self.forecasters[0].run.metrics.get("leaks", ()))
        inputs, params = (
            ReplayInputs(market, forecasts, first, features=features),
            ParamsBuilder(self.name, setup.contract),
        )
        return Simulation(inputs, params, SimOptions(program=program), horizons, notices=notices)

    def gpu_problem(self) -> str | None:
        """Returns why the function cannot run on a GPU, as far as that shows before compiling."""
        if not self.definition.compiles:
            return f"{self.name} has compile=False, so it runs on the CPU alone."
        try:
            require_extra("cuda-strategies", "Your own strategy on a GPU", "numba_cuda")
        except LeadlineError as error:
            return str(error)
        return None


def require_features(market: Market, names: Sequence[str]) -> None:
    built_in = FEATURE_SETS[market.kind].names
    if missing := [name for name in names if name not in market.extra and name not in built_in]:
        raise LeadlineError(
            f"The strategy reads features that {market.symbol} lacks here: {listed(missing)}. Add them with "
            "market.with_features(...) or --features. market.features() shows what there is."
        )


def _feature_columns(market: Market, names: Sequence[str]) -> list[NDArray[np.floating]]:
    require_features(market, names)
    built_in = FEATURE_SETS[market.kind].names
    standard: Callable[[], Float32Array] = functools.cache(lambda: compute_features(market))
    return [
        market.extra[name].values if name in market.extra else standard()[:, built_in.index(name)] for name in names
    ]


def _table_forecasts(market: Market, *, needs_p_up: bool) -> tuple[list[str], Float32Array]:
    """Returns the horizons, and their expected moves and then their `p_up`. In a hole of the table both are neutral."""
    moves = expected_moves_of(market)
    centred = [market.extra.get(f"{FORECAST_PREFIX}p_up_{key}") for key in moves]
    if needs_p_up and not any(centred):
        raise LeadlineError("The strategy reads p_up, and the table of forecasts has no column p_up_<h>.")
    p_up = [np.nan_to_num(column.values) + 0.5 if column else np.full(len(market), np.nan) for column in centred]
    return list(moves), np.stack([*map(np.nan_to_num, moves.values()), *p_up], 1, dtype=np.float32)
