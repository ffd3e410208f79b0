"""The part of a job that needs PyTorch: learning from a fold."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import threadpoolctl
import torch

from leadline.agents import job as agents
from leadline.agents.config import AgentConfig
from leadline.agents.folds import train_fold
from leadline.agents.notices import before_training
from leadline.data.market import Market
from leadline.forecast import job as forecasts
from leadline.forecast.config import ForecastConfig
from leadline.research.experiment import Experiment
from leadline.research.walk_forward.folds import Fold
from leadline.runs.archive import pack, unpack
from leadline.runs.folder import RunFolder
from leadline.runtime.device import choose_device
from leadline.trading.choices import Model, warn_all


def check(subject: Experiment) -> None:
    """Refuse what the learner would, whatever the data."""
    if subject.kind == "agent":
        agents.configure(None, subject.sections_of(AgentConfig), None, resume=False, force=False)
    else:
        forecasts.configure(None, subject.sections_of(ForecastConfig), resume=False, force=False)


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
    view: Market, subject: Experiment, fold: Fold, device: str, earlier: bytes
) -> tuple[Model, dict[str, Any], bytes]:
    """The model, its scores, and what the next fold of a warm walk takes as `earlier`."""
    split, hardware, warm = fold.split(view, subject.config.split), choose_device(device), subject.config.walk.warm
    if subject.kind == "agent":
        config = agents.configure(None, subject.sections_of(AgentConfig) | split, None, resume=False, force=False)
        warn_all(before_training(view, config, None))
        agent, lasting = train_fold(view, config, hardware, earlier)
        return agent, {}, lasting if warm else b""

    with tempfile.TemporaryDirectory(prefix="leadline-") as scratch:
        parent, folder = RunFolder(Path(scratch, "earlier")), RunFolder(Path(scratch, "run")) if warm else None
        if earlier:
            unpack(earlier, parent)
            split["train.init"] = str(parent.path)
        chosen = forecasts.configure(folder, subject.sections_of(ForecastConfig) | split, resume=False, force=False)
        model = forecasts.train_forecaster(view, chosen, hardware, folder, resume=False, force=False)
        scores = {"auc": model._metrics["auc"], "logistic_auc": model._metrics["baselines"]["logistic"]["auc"]}
        return model, scores, pack(folder, folder.essentials) if folder else b""
