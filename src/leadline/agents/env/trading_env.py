"""The vector environment over the simulator. Its market, accounts and results all stay on one device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leadline.agents.config import RewardConfig
from leadline.agents.env.observations import ACCOUNT_INPUTS, Observations
from leadline.agents.env.vector import Transition
from leadline.data.market import Ints, Market
from leadline.forecast.inference import Floats
from leadline.native import _core
from leadline.native.cuda_kernels import ENVIRONMENT
from leadline.runtime.kernels.launching import load_kernel
from leadline.trading.simulator.accounts import SimOptions
from leadline.trading.simulator.gpu import addresses, block_size, view_macros
from leadline.trading.simulator.structs import (
    ACCOUNT,
    CONSUMED_LIQUIDITY,
    NEVER,
    ORDER,
    SIM_BATCH,
    STRATEGIES,
    Records,
    as_words,
)
from leadline.training.telemetry import Gauge, Telemetry

LANE, RULES, ARENA = map(np.dtype, _core.environment_types())
BRANCHES = {
    "direction": ("short", "hold", "long", "flat"),
    "size": ("small", "half", "full"),
    "type": ("market", "ioc", "passive"),
    "urgency": ("low", "medium", "high"),
}
SHORT, HOLD, LONG, FLAT = range(len(BRANCHES["direction"]))
NEEDS_A_LIMIT = "An agent's sizes are shares of risk.position_limit, so that rule cannot be off."
REWARD_PARTS = "profit_reward", "drawdown_penalty", "inventory_penalty", "tail_penalty"
_TERMINAL, _TRUNCATED, _HELD, _MOVE = range(len(REWARD_PARTS), len(REWARD_PARTS) + 4)  # `Outcome` in environment.hpp
PLACE_VALUES = 27, 9, 3, 1  # of the branches in an action's code: `action_code` in agent.hpp
_SCRIPTS = "random", "momentum", "random", "mean-reversion", "vwap"


class EpisodeData:
    """Pieces of a market, end to end, with what the agent sees at each event."""

    def __init__(
        self, market: Market, observations: Observations, signs: Floats, pieces: Sequence[range], device: torch.device
    ) -> None:
        self.names = observations.names
        self.events = np.concatenate([np.arange(own.start, own.stop) for own in pieces])
        events, self.tick_nanos, self.device = self.events, market.instrument.tick_nanos, device
        opens = np.zeros(len(events) + 1, np.int8)
        opens[np.cumsum([0, *map(len, pieces)])] = 1
        trades = market.trades.where(np.isin(market.trades.event, events, kind="table"))
        outages = np.full(len(market) * bool(len(market.outages.ts)), NEVER)
        outages[market.outages.event] = market.outages.ts
        columns = {
            "ts": market.ts[events],
            "values": market.values[events].reshape(len(events), -1),
            "trade_price_nanos": trades.price_nanos,
            "trade_size": trades.size,
            "trade_side": trades.side,
            "trade_start": np.append(np.searchsorted(trades.event, events), len(trades.event)),
            "outage_ts": outages[events] if len(outages) else outages,
            "opens": opens,
            "features": observations.features[events],
            "volatility": observations.volatility[events],
            "signs": signs,
        }
        self.columns = {name: torch.from_numpy(np.ascontiguousarray(own)).to(device) for name, own in columns.items()}

    def __len__(self) -> int:
        return len(self.events)

    @staticmethod
    def event_bytes(market: Market, inputs: int) -> int:
        return int(market.values[0].nbytes + 4 * inputs + 29 + 17 * len(market.trades.event) // len(market))


@dataclass(frozen=True)
class Episodes:
    """Training: each lane restarts at a random event, after `length` decisions."""

    length: int
    seed: int
    mirror: bool
    reward: RewardConfig
    scripts: bool = False
    restarts: bool = True  # by itself


def reward_unit(terms: Records, kelly: bool) -> Ints:
    """In lots: what each account can usually hold. The Kelly cap keeps it near its floor."""
    units: Ints = (terms["position_limit"] // (4 if kelly else 1)).clip(1)
    return units


def lane_bytes(inputs: int) -> int:
    return SimOptions().account_bytes + LANE.itemsize + 8 * inputs + 400


class TradingEnv:
    """A lane for each row of `terms`. With `spans` in place of episodes, each runs once over its rows of the course."""

    branches = tuple(map(len, BRANCHES.values()))

    def __init__(self, episode_data: EpisodeData, terms: Records, mode: Episodes | Sequence[range], unit: Ints) -> None:
        count, width, device = len(terms), episode_data.columns["features"].shape[1], episode_data.device
        self.names, self.events = episode_data.names, episode_data.events
        lanes, rules = np.zeros(count, LANE), np.zeros(1, RULES)
        rules["width"], lanes["unit"], lanes["stop"] = width, unit, len(episode_data)
        if isinstance(mode, Episodes):
            for name, value in {
                "episode": mode.length,
                "seed": mode.seed,
                "restarts": mode.restarts,
                "mirrors": mode.mirror,
                **vars(mode.reward),
            }.items():
                rules[name] = value
            lanes["script"] = np.resize(list(map(STRATEGIES.index, _SCRIPTS)), count) * mode.scripts
        else:
            lanes["start"], lanes["stop"] = [own.start for own in mode], [own.stop for own in mode]

        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(count, *shape, dtype=dtype, device=device)

        self._changing = {
            "accounts": zeros(ACCOUNT.itemsize // 8),
            "orders": zeros(_core.STRATEGY_SLOTS, ORDER.itemsize // 8),
            "used": zeros(_core.USED_SLOTS, CONSUMED_LIQUIDITY.itemsize // 8),
            "lanes": torch.tensor(as_words(lanes), device=device),
            **{
                name: zeros(width + len(ACCOUNT_INPUTS), dtype=torch.float32)
                for name in ("observation", "last_observation")
            },
            "outcome": zeros(_MOVE + 1, dtype=torch.float32),
            "scripted": zeros(),
        }
        self.observation, self._actions, self._tick_nanos = (
            self._changing["observation"],
            zeros(len(BRANCHES)),
            episode_data.tick_nanos,
        )
        fixed = {
            "terms": torch.tensor(as_words(terms), device=device),
            "rules": torch.tensor(as_words(rules)[0], device=device),
        }
        self._job = episode_data.columns | fixed | self._changing
        self._advance = self._launcher(self._actions)
        self._rest_of_script = torch.full((count, len(BRANCHES) - 1), -1, device=device)
        self.gauges = [Gauge(name, "environment") for name in (*REWARD_PARTS, "exposure")]
        self.begin()

    def begin(self, draw: int = 0) -> None:
        """Open every lane's account anew. With episodes, `draw` and the seed decide where."""
        self.lane_field("episodes").fill_(draw)
        self._launcher(self._actions[:0])()

    def step(self, actions: Tensor) -> Transition:
        self._actions.copy_(actions)
        self._advance()
        outcome, last = self._changing["outcome"], self._changing["last_observation"]
        reward = outcome[:, : len(REWARD_PARTS)].sum(1)
        return Transition(reward, outcome[:, _TERMINAL], outcome[:, _TRUNCATED], last, outcome[:, _MOVE])

    def scripted_actions(self) -> Tensor:
        """Two lanes in five follow the random strategy, and one each momentum, mean reversion and VWAP.

        They give only the direction. A fixed size or type would take the blame for their losses.
        """
        return torch.cat([self._changing["scripted"][:, None], self._rest_of_script], 1)

    def measure(self, telemetry: Telemetry) -> None:
        means = self._changing["outcome"].mean(0)
        telemetry.span(REWARD_PARTS).copy_(means[: len(REWARD_PARTS)])
        telemetry["exposure"].copy_(means[_HELD])

    def health(self) -> dict[str, Tensor]:
        sizes = self._changing["outcome"][:, : len(REWARD_PARTS)].abs().sum(0)
        return {"penalty_share": sizes[1:].sum() / sizes.sum().clamp(min=1e-12)}

    def state(self) -> dict[str, Tensor]:
        return dict(self._changing)

    def lane_field(self, name: str) -> Tensor:
        """A view of one of the lanes' whole numbers."""
        return self._changing["lanes"][:, (LANE.names or ()).index(name)]

    def account_fields(self, group: str, first: str, count: int = 1) -> Tensor:
        """A view of neighbouring numbers of one type in the accounts: [lanes, count]."""
        fields: Any = ACCOUNT.fields
        inner, start = fields[group]
        kind, offset = inner.fields[first]
        accounts = self._changing["accounts"]
        return (accounts.view(torch.float64) if kind.kind == "f" else accounts)[:, (start + offset) // 8 :][:, :count]

    def accounts(self) -> Records:
        return self._changing["accounts"].cpu().numpy().copy().view(ACCOUNT)[:, 0]

    def reward_parts(self) -> NDArray[np.float32]:
        return self._changing["outcome"][:, : len(REWARD_PARTS)].cpu().numpy().copy()

    def _launcher(self, actions: Tensor) -> Any:
        job, device, count = self._job | {"actions": actions}, actions.device, len(self._actions)
        if device.type != "cuda":
            arrays = {name: own.numpy() for name, own in job.items()}
            return lambda: _core.step_lanes(**arrays, tick_nanos=self._tick_nanos)
        sizes = {"rows": len(job["ts"]), "count": count, "slots": _core.STRATEGY_SLOTS, "tick_nanos": self._tick_nanos}
        structures = [
            addresses(kind, dict.fromkeys(SIM_BATCH.names or (), 0) | job | sizes, device)
            for kind in (SIM_BATCH, ARENA)
        ]
        kernel = load_kernel(device, ENVIRONMENT.variant(**view_macros(job["values"])), "step_lanes")
        block = block_size(count, device)
        return lambda: kernel.launch(count, block, *structures)
