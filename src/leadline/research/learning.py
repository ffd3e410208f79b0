"""The part of a job that needs PyTorch: learning from a fold."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import threadpoolctl
import torch

from leadline.agents import job as agents
from leadline.agents.config import AgentConfig
from leadline.agents.notices import before_training
from leadline.data.market import Market
from leadline.forecast import job as forecasts
from leadline.forecast.config import ForecastConfig
from leadline.forecast.warm_start import WarmStart
from leadline.research.experiment import Experiment
from leadline.research.walk_forward.folds import Fold
from leadline.runs.folder import RunOutput
from leadline.runtime.device import choose_device
from leadline.runtime.errors import warn_all
from leadline.trading.trained_models import TrainedModel


def check(subject: Experiment) -> None:
    """Refuse what the learner would, whatever the data."""
    if subject.kind == "agent":
        agents.configure(subject.sections_of(AgentConfig), RunOutput("agent"))
    else:
        forecasts.configure(subject.sections_of(ForecastConfig), RunOutput("forecaster"))


@contextmanager
def one_thread() -> Iterator[None]:
    """The order of a sum depends on the number of threads, and a result must not depend on that of the workers."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpoolctl.threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(before)


def learn(
    view: Market, subject: Experiment, fold: Fold, device: str, warm_start: WarmStart | None
) -> tuple[TrainedModel, dict[str, Any], WarmStart | None]:
    """The model, its scores, and what the next fold of a warm walk starts from."""
    split, hardware, warm = fold.split(view, subject.config.split), choose_device(device), subject.config.walk.warm
    if subject.kind == "agent":
        config = agents.configure(subject.sections_of(AgentConfig) | split, RunOutput("agent"))
        warn_all(before_training(view, config, None))
        policy, next_start = agents.train_fold(view, config, hardware, warm_start)
        return policy, {}, next_start if warm else None

    settings, output = subject.sections_of(ForecastConfig) | split, RunOutput("forecaster")
    if warm_start:  # of the default horizons, only those that fitted the first fold
        settings.setdefault("train.horizons", warm_start.horizons)
    model = forecasts.train_forecaster(view, forecasts.configure(settings, output), hardware, output, warm_start)
    metrics = model.metrics
    scores = {"auc": metrics["auc"], "logistic_auc": metrics["baselines"]["logistic"]["auc"]}
    return model, scores, model.warm_start() if warm else None
