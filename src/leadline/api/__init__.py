"""The public functions. Each imports what it needs when it runs, so reading never imports PyTorch."""

from leadline.api.agents import gym_env, log_actions, train_agent
from leadline.api.forecasts import blend, load, read, train
from leadline.api.research import tune, validate
from leadline.api.trading import backtest, paper

__all__ = [
    "backtest",
    "blend",
    "gym_env",
    "load",
    "log_actions",
    "paper",
    "read",
    "train",
    "train_agent",
    "tune",
    "validate",
]
