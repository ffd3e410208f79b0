"""The controllers of `adaptive`. Each is a component that sets some constant from signals on the bus."""

from leadline.agents.components.base import Component
from leadline.agents.controllers.bounds import Bounds
from leadline.agents.controllers.folds import WarmUp
from leadline.agents.controllers.noise import Noise
from leadline.agents.controllers.optimizer import Steps
from leadline.agents.controllers.polyak import Polyak
from leadline.agents.controllers.quantiles import Levels
from leadline.agents.controllers.reward_scale import RewardScale
from leadline.agents.controllers.risk import RiskStatistics
from leadline.agents.controllers.shares import LossShares
from leadline.agents.controllers.support import MovingAtoms
from leadline.agents.controllers.trading import Trading

CONTROLLERS: dict[str, type[Component]] = {  # in the order in which they steer
    "scale": RewardScale,
    "polyak": Polyak,
    "trading": Trading,
    "support": MovingAtoms,
    "noise": Noise,
    "levels": Levels,
    "warm_up": WarmUp,
    "steps": Steps,
    "risk": RiskStatistics,
    "bounds": Bounds,
    "shares": LossShares,
}
