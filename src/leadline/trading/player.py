"""A trained policy, as a backtest sees it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from leadline.data.market import Market
from leadline.trading.contract import Contract
from leadline.trading.simulator.params import ParamsBuilder
from leadline.trading.simulator.replay import ReplayResult


class Player(ABC):
    _trained_on: Mapping[str, Any]
    _config: Any

    @abstractmethod
    def _costs(self) -> dict[str, Any]:
        """The settings that it trained under, as `section.key`."""

    @abstractmethod
    def _given_multiplier(self, symbol: str) -> float | None:
        """The setting that it trained under, if that was on this symbol."""

    @abstractmethod
    def _setup(self, contract: Contract) -> ParamsBuilder: ...

    @abstractmethod
    def _playing(self, market: Market) -> Callable[..., ReplayResult]:
        """What stands in for `replay` on this market."""
