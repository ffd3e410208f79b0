"""The controllers of `adaptive`. Each is a component that tunes some hyperparameter from the telemetry."""

from leadline.agents.components.base import Component
from leadline.agents.controllers import acting, optimization, returns

CONTROLLERS: dict[str, type[Component]] = {  # in the order that they run; checkpoints store the keys
    "scale": returns.RewardNormalization,
    "polyak": returns.AdaptiveTau,
    "trading": acting.TradingActivity,
    "support": returns.AdaptiveSupport,
    "noise": acting.ExplorationNoise,
    "levels": acting.QuantileLevels,
    "warm_up": optimization.WarmUp,
    "steps": optimization.AdaptiveAdam,
    "risk": acting.PooledRiskStatistics,
    "bounds": optimization.OutlierClipping,
    "shares": optimization.LossWeighting,
}
