"""Scoring a policy on the validation part."""

from typing import NamedTuple

import numpy as np
import torch

from leadline.agents.env.factory import EnvFactory
from leadline.agents.networks.policy import Policy
from leadline.agents.strategy import PolicyRollout
from leadline.trading.simulator.params import net_pnl

_MIN_WINDOWS, _MAX_WINDOWS = 8, 256
_TARGET_DECISIONS, _MAX_DECISIONS = 200, 1000  # in a window


class ValidationScore(NamedTuple):
    net_pnl: float
    lower_bound: float  # the P&L less twice its standard error, so that a lucky bet does not beat staying flat
    flat_share: float  # of the windows, those with no fill


class ValidationRollout:
    """Trades windows of the validation part side by side, each with a new account."""

    def __init__(self, factory: EnvFactory, policy: Policy, device: torch.device) -> None:
        data, decide_every = factory.episode_data(factory.split.validation, device), factory.observer.decide_every
        count = int(np.clip(len(data) // (_TARGET_DECISIONS * decide_every), _MIN_WINDOWS, _MAX_WINDOWS))
        edges = np.linspace(0, len(data), count + 1).astype(np.int64).tolist()
        windows = [window[: _MAX_DECISIONS * decide_every] for window in map(range, edges[:-1], edges[1:])]
        self._params, self._contract = factory.params.repeat(count), factory.contract
        self._rollout = PolicyRollout(policy, data, self._params, windows, factory.unit)

    def __call__(self) -> ValidationScore:
        accounts = self._rollout.run()
        nets = net_pnl(self._params, accounts, self._contract)
        lower_bound = nets.sum() - 2 * nets.std(ddof=1) * np.sqrt(len(nets))
        return ValidationScore(
            float(nets.sum()), float(lower_bound), float((accounts["exchange"]["fills"] == 0).mean())
        )
