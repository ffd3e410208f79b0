"""Scoring a policy on the validation part."""

from typing import NamedTuple

import numpy as np
import torch

from leadline.agents.env.factory import EnvFactory
from leadline.agents.networks.policy import Policy
from leadline.agents.strategy import PolicyRollout
from leadline.trading.simulator.params import net_pnl

_MAX_STRETCHES, _MIN_STRETCHES = 256, 8
_STRETCH_DECISIONS = 200, 1000  # the shortest that is wanted, and the longest


class Score(NamedTuple):
    net_pnl: float
    cautious: float  # less twice its standard error, so that a lucky bet does not beat weights that stay flat
    flat_share: float  # of the stretches


class ValidationRollout:
    """Stretches of the validation part, side by side, each with a new account."""

    def __init__(self, factory: EnvFactory, policy: Policy, device: torch.device) -> None:
        episode_data, every = factory.episode_data(factory.split.validation, device), factory.setup.decide_every
        count = int(np.clip(len(episode_data) // (_STRETCH_DECISIONS[0] * every), _MIN_STRETCHES, _MAX_STRETCHES))
        edges = np.linspace(0, len(episode_data), count + 1).astype(np.int64).tolist()
        spans = [own[: _STRETCH_DECISIONS[1] * every] for own in map(range, edges[:-1], edges[1:])]
        self._terms, self._contract = factory.terms.repeat(count), factory.setup.contract
        self._play = PolicyRollout(policy, episode_data, self._terms, spans, factory.unit)

    def __call__(self) -> Score:
        nets = net_pnl(self._terms, accounts := self._play.run(), self._contract)
        cautious = nets.sum() - 2 * nets.std(ddof=1) * np.sqrt(len(nets))
        return Score(float(nets.sum()), float(cautious), float((accounts["ledger"]["fills"] == 0).mean()))
