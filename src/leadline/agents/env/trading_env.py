"""The vectorised environment over the simulator, and what an agent observes in it. All of it stays on one device."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.signal import lfilter
from torch import Tensor, nn

from leadline.agents.config import RewardConfig
from leadline.agents.env.actions import POSITIONS, QUOTES, ActionSpace
from leadline.agents.env.vector import Transition
from leadline.data.market import SIGNED, UNSIGNED, Float32Array, Ints, Market, MarketKind
from leadline.features.extra import Extra, with_extra
from leadline.features.sets import standard_set
from leadline.forecast.baselines import Scaler, signed_probability
from leadline.forecast.forecaster import Forecaster
from leadline.native import _core
from leadline.native.cuda_kernels import ENVIRONMENT
from leadline.runtime.kernels.launching import load_kernel
from leadline.runtime.messages import LeadlineError
from leadline.trading.simulator import structs
from leadline.trading.simulator.accounts import SimOptions
from leadline.trading.simulator.exchange_view import (
    foreseen_ends,
    simulated_outages,
    simulated_prints,
    simulated_values,
)
from leadline.trading.simulator.gpu import block_size, device_struct, view_macros
from leadline.trading.simulator.structs import ACCOUNT, SIM_BATCH, Records, as_words
from leadline.training.telemetry import Gauge, Telemetry

ENV_STATE, ENV_CONFIG, ENV_BATCH = map(np.dtype, _core.environment_types())
REWARD_PARTS = "profit_reward", "drawdown_penalty", "inventory_penalty", "tail_penalty"
# The columns after the reward's parts: `StepOutput` in native/sim/environment.hpp.
_TERMINAL, _TRUNCATED, _EXPOSURE, _MOVE = range(len(REWARD_PARTS), len(REWARD_PARTS) + 4)
_SCRIPTS = "random", "momentum", "random", "mean-reversion", "vwap"
_CHECKPOINT_KEYS = {"consumed": "used", "states": "lanes"}
_VOLATILITY_DECISIONS = 200


@dataclass(frozen=True)
class Observations:
    """The market's part of each observation, with a row for each event."""

    market: Market
    names: tuple[str, ...]  # of the features, and then of the account's inputs
    features: NDArray[np.float32]
    signs: NDArray[np.float32]  # of the features in the mirror image
    volatility: NDArray[np.float32]  # of the mid from one decision to the next, in half ticks
    actions: ActionSpace = POSITIONS


def volatility_decay(decide_every: int) -> float:
    return 1 - 1 / (_VOLATILITY_DECISIONS * decide_every)


def mean_square_sums(market: Market, decide_every: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Returns the decayed sums of the mid's squared changes and of their weights, at each event."""
    moves = np.diff(market.mid_half_ticks(), prepend=0) * ~market.resets()
    denominator = [1, -volatility_decay(decide_every)]
    return lfilter([1], denominator, np.square(moves, dtype=np.float64)), lfilter([1], denominator, np.ones(len(moves)))


def volatility(market: Market, decide_every: int, floor: float) -> Float32Array:
    """Returns the mid's volatility per decision, from a running mean of squares over past events alone."""
    squares, weights = mean_square_sums(market, decide_every)
    return np.array(np.sqrt(decide_every * squares / weights).clip(floor), np.float32)


def reward_unit(params: Records, *, kelly: bool) -> Ints:
    """Returns the lots that each account can typically hold. The Kelly cap keeps that near its floor."""
    return np.array(params["position_limit"] // (4 if kelly else 1)).clip(1)


class ObservationBuilder(nn.Module):
    """Computes and scales the observations. Its scaling is stored with the run."""

    def __init__(
        self,
        kind: MarketKind,
        decide_every: int,
        forecaster: Forecaster | None,
        extra: Extra = (),
        actions: ActionSpace = POSITIONS,
        only: Collection[str] | None = None,
    ) -> None:
        """`only` names a stored agent's inputs, which may leave out some of the forecaster's."""
        super().__init__()
        self.kind, self.decide_every, self.forecaster, self.actions = kind, decide_every, forecaster, actions
        self.features = with_extra(standard_set(kind, 1), extra)  # an agent measures the volatility at its own pace
        forecasts: dict[str, int] = {}
        for horizon in forecaster.horizons if forecaster else ():
            forecasts |= {f"lean_{horizon}": SIGNED, f"p_move_{horizon}": UNSIGNED, f"expected_move_{horizon}": SIGNED}
        self._is_observed = [only is None or name in only for name in forecasts]
        mirror = {"log_volatility": UNSIGNED, **dict(compress(forecasts.items(), self._is_observed))}
        if taken := [column.name for column in extra if column.name in (*mirror, *actions.account_inputs)]:
            raise LeadlineError(f"An agent observes {taken[0]!r} already. Give your feature another name.")
        mirror = {**self.features.sign_by_name, **mirror}
        self.names = *mirror, *actions.account_inputs
        self.signs = np.array(list(mirror.values()), np.float32)
        self.scaler = Scaler(slice(0, len(mirror)))

    def columns(
        self, features: Float32Array, sigma: Float32Array, tick: float, forecasts: Sequence[Sequence[Float32Array]]
    ) -> Float32Array:
        """Returns the unscaled inputs. `forecasts` has each horizon's `p_up`, `p_move` and expected move."""
        columns = [
            column
            for up, p_move, move in forecasts
            for column in (signed_probability(up, p_move), p_move, move / np.float32(tick))
        ]
        return np.column_stack([features, np.log(sigma / np.float32(tick)), *compress(columns, self._is_observed)])

    def build(self, market: Market, tick_nanos: int | None, fit_on: slice | None = None) -> Observations:
        """Distances count in ticks of `tick_nanos`, and the volatility is at least half of one."""
        tick = (tick_nanos or market.instrument.tick_nanos) / market.instrument.tick_nanos
        sigma, forecasts = volatility(market, self.decide_every, tick), []
        if self.forecaster:
            table = self.forecaster.predict(market)
            for horizon in self.forecaster.horizons:
                forecasts.append(
                    [table[f"{name}_{horizon}"].to_numpy() for name in ("p_up", "p_move", "expected_move")]
                )
        raw = self.columns(self.features.compute(market, tick_nanos), sigma, tick, forecasts)
        if fit_on:
            self.scaler.fit_rows(raw, fit_on, self.signs)
        rows: Tensor
        for rows in torch.from_numpy(raw).split(1 << 16):  # type: ignore[no-untyped-call]
            rows.copy_(self.scaler(rows))
        return Observations(market, self.names, raw, self.signs, sigma, self.actions)


class EpisodeData:
    """Segments of a market, end to end on a device, with what the agent observes at each event."""

    def __init__(self, observations: Observations, segments: Sequence[range], device: torch.device) -> None:
        market = observations.market
        self.names, self.actions, self.device = observations.names, observations.actions, device
        self.scalars = {"tick_nanos": market.instrument.tick_nanos, "sample_ns": market.sample_ns}
        self.events = events = np.concatenate([np.arange(segment.start, segment.stop) for segment in segments])
        segment_start = np.zeros(len(events) + 1, np.int8)
        is_foreseen = np.array([True, *foreseen_ends(market, segments)])
        segment_start[np.cumsum([0, *map(len, segments)])] = np.where(is_foreseen, 1, 2)  # as `SegmentStart`
        prints, matched = simulated_prints(market, segments[0].start, segments[-1].stop)
        prints, outages = prints[np.isin(prints["event"], events, kind="table")], simulated_outages(market)
        outage_ts = np.full(len(market) if len(outages.ts) else 0, structs.NEVER)
        outage_ts[outages.event] = outages.ts
        arrays = {
            "ts": market.ts[events],
            "values": simulated_values(market, events),
            "prints": as_words(prints),
            "matched": matched.copy(),
            "print_start": np.append(np.searchsorted(prints["event"], events), len(prints)),
            "outage_ts": outage_ts[events] if len(outage_ts) else outage_ts,
            "segment_start": segment_start,
            "features": observations.features[events],
            "volatility": observations.volatility[events],
            "signs": observations.signs,
        }
        self.columns = {name: torch.from_numpy(np.ascontiguousarray(arrays[name])).to(device) for name in arrays}

    def __len__(self) -> int:
        return len(self.events)

    def __deepcopy__(self, memo: object) -> Self:
        """Nothing changes it, so the copies of an environment share it."""
        return self

    @staticmethod
    def event_bytes(market: Market, inputs: int) -> int:
        print_bytes = structs.PRINT.itemsize * len(market.tape.event) + market.matches.nbytes
        return int(market.values[0].nbytes + 4 * inputs + 29 + print_bytes // len(market))


@dataclass(frozen=True)
class RandomEpisodes:
    """The training mode: each episode starts at a random event, and lasts `length` decisions."""

    length: int
    seed: int
    mirror: bool
    reward: RewardConfig
    scripts: bool = False  # also compute what the scripted strategies would do
    auto_reset: bool = True


def bytes_per_env(inputs: int) -> int:
    return SimOptions().account_bytes() + ENV_STATE.itemsize + 8 * inputs + 400


class TradingEnv:
    """An env for each row of `params`. Without random episodes, each runs once: over its span, or all of the data."""

    def __init__(
        self, data: EpisodeData, params: Records, mode: RandomEpisodes | Sequence[range] = (), *, kelly: bool
    ) -> None:
        num_envs, width, device = len(params), data.columns["features"].shape[1], data.device
        self.data, self.names, self.params, self.branches = data, data.names, params, data.actions.branches
        states, config = np.zeros(num_envs, ENV_STATE), np.zeros(1, ENV_CONFIG)
        config["width"], config["quotes"] = width, data.actions == QUOTES
        states["stop"], states["unit"] = len(data), reward_unit(params, kelly=kelly)
        if isinstance(mode, RandomEpisodes):
            config["episode"], config["seed"] = mode.length, mode.seed
            config["restarts"], config["mirrors"] = mode.auto_reset, mode.mirror
            for name, weight in mode.reward:
                config[name] = weight
            if mode.scripts:
                states["script"] = np.resize(list(map(structs.STRATEGIES.index, _SCRIPTS)), num_envs)
        elif mode:
            states["start"], states["stop"] = [span.start for span in mode], [span.stop for span in mode]

        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(num_envs, *shape, dtype=dtype, device=device)

        self.observation = zeros(len(self.names), dtype=torch.float32)
        self._mutable = {
            "accounts": zeros(ACCOUNT.itemsize // 8),
            "orders": zeros(_core.STRATEGY_SLOTS, structs.ORDER.itemsize // 8),
            "consumed": zeros(_core.CONSUMED_SLOTS, structs.CONSUMED_LIQUIDITY.itemsize // 8),
            "states": torch.tensor(as_words(states), device=device),
            "observation": self.observation,
            "last_observation": torch.zeros_like(self.observation),
            "outcome": zeros(_MOVE + 1, dtype=torch.float32),
            "scripted": zeros(),
        }
        self._performance = zeros(0 if isinstance(mode, RandomEpisodes) else structs.PERFORMANCE.itemsize // 8)
        self._constant = {
            "params": torch.tensor(as_words(params), device=device),
            "config": torch.tensor(as_words(config)[0], device=device),
        }
        self._actions = zeros(len(self.branches))
        self._advance = self._launcher(self._actions)
        self._unscripted_branches = torch.full((num_envs, len(self.branches) - 1), -1, device=device)
        self.gauges = [Gauge(name, "environment") for name in (*REWARD_PARTS, "exposure")]
        self.reset()

    def __getstate__(self) -> dict[str, object]:
        """The native step is bound to this env's memory, so a copy binds its own."""
        return {name: value for name, value in vars(self).items() if name != "_advance"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._advance = self._launcher(self._actions)

    @property
    def reward_parts(self) -> Tensor:
        """Those of the last step."""
        return self._mutable["outcome"][:, : len(REWARD_PARTS)]

    def reset(self, draw: int = 0) -> None:
        """Opens a new account in every env. With random episodes, `draw` and the seed decide where each starts."""
        self.env_field("episodes").fill_(draw)
        self._launcher(self._actions[:0])()

    def step(self, actions: Tensor) -> Transition:
        self._actions.copy_(actions)
        self._advance()
        outcome, next_obs = self._mutable["outcome"], self._mutable["last_observation"]
        reward = self.reward_parts.sum(1)
        return Transition(reward, outcome[:, _TERMINAL], outcome[:, _TRUNCATED], next_obs, outcome[:, _MOVE])

    def scripted_actions(self) -> Tensor:
        """Two envs in five follow the random strategy, and one each momentum, mean reversion and VWAP.

        They give only the direction. A fixed size or type would take the blame for their losses. Quotes are left open.
        """
        return torch.cat([self._mutable["scripted"][:, None], self._unscripted_branches], 1)

    def record_gauges(self, telemetry: Telemetry) -> None:
        means = self._mutable["outcome"].mean(0)
        telemetry.span(REWARD_PARTS).copy_(means[: len(REWARD_PARTS)])
        telemetry["exposure"].copy_(means[_EXPOSURE])

    def health(self) -> dict[str, Tensor]:
        sizes = self.reward_parts.abs().sum(0)
        return {"penalty_share": sizes[1:].sum() / sizes.sum().clamp(min=1e-12)}

    def state(self) -> dict[str, Tensor]:
        return {_CHECKPOINT_KEYS.get(name, name): tensor for name, tensor in self._mutable.items()}

    def env_field(self, name: str) -> Tensor:
        """Returns a view of one integer field of every env's `EnvState`."""
        return self._mutable["states"][:, (ENV_STATE.names or ()).index(name)]

    def account_fields(self, group: str, first: str, count: int = 1) -> Tensor:
        """Returns a view of adjacent fields of one type in every env's `Account`, as [envs, count]."""
        fields: Any = ACCOUNT.fields
        struct, start = fields[group]
        dtype, offset = struct.fields[first]
        accounts = self._mutable["accounts"]
        return (accounts.view(torch.float64) if dtype.kind == "f" else accounts)[:, (start + offset) // 8 :][:, :count]

    def accounts(self) -> Records:
        return self._mutable["accounts"].cpu().numpy().copy().view(ACCOUNT)[:, 0]

    def performance(self) -> Records:
        """Returns each account's running statistics, which random episodes do not keep."""
        return self._performance.cpu().numpy().copy().view(structs.PERFORMANCE)[:, 0]

    def _launcher(self, actions: Tensor) -> Callable[[], None]:
        """Returns the native step, bound to this tensor of actions. With no actions, it resets the envs."""
        tensors = (
            self.data.columns | self._constant | self._mutable | {"actions": actions, "performance": self._performance}
        )
        device, num_envs, scalars = actions.device, len(self._actions), self.data.scalars
        if device.type != "cuda":
            arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
            return lambda: _core.step_envs(**arrays, **scalars)
        sizes = {"rows": len(self.data), "count": num_envs, "slots": _core.STRATEGY_SLOTS, **scalars}
        fields = dict.fromkeys(SIM_BATCH.names or (), 0) | tensors | sizes
        arguments = [device_struct(dtype, fields, device) for dtype in (SIM_BATCH, ENV_BATCH)]
        kernel = load_kernel(device, ENVIRONMENT.variant(**view_macros(tensors["values"])), "step_envs")
        block = block_size(num_envs, device)
        return lambda: kernel.launch(num_envs, block, *arguments)
