"""What a paper account needs of an agent, and the part of its saved state that is the agent's."""

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from leadline.data.market import Market
from leadline.features.extra import Extra
from leadline.trading.simulator.structs import Records

if TYPE_CHECKING:
    from torch import Tensor

    from leadline.forecast.provenance import Provenance
    from leadline.forecast.signal import Signal

_FIELDS = "quotes", "unit", "decay", "min_volatility", "squares", "weights", "held", "side", "volatility"
AGENT_STATE = np.dtype([*((name, "f8") for name in _FIELDS), ("account_inputs", "f8", 9)])  # as bindings/paper.cpp's
AgentState: TypeAlias = np.void


class LiveAgent(Protocol):
    provenance: "Provenance"
    decide_every: int
    signals: list["Signal"]  # of its forecaster, if it has one
    features: tuple[str, ...]  # that it reads, built-in or extra
    extra: Extra
    memory: tuple["Tensor", ...]  # what its policy keeps between decisions

    @property
    def weights(self) -> Sequence["Tensor"]: ...

    def start(self, state: AgentState, params: Records, tick: float) -> None:
        """Fills in the state's constants. `tick` is the features' tick over the account's."""

    def warm_up(self, state: AgentState, market: Market) -> None: ...

    def act(self, state: AgentState, inputs: NDArray[np.float64]) -> int:
        """Returns the action's code. `inputs` holds the signals' columns, and then `features`."""


def weights_digest(agent: LiveAgent) -> str:
    return hashlib.sha256(b"".join(tensor.cpu().numpy().tobytes() for tensor in agent.weights)).hexdigest()
