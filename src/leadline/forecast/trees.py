"""LightGBM's boosted trees: fitting them, and running them from their text with no need of that library."""

import json
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from leadline.data.market import Float32Array
from leadline.features.extra import columns_by_feature, without_levels
from leadline.forecast.baselines import outcome_masks, subsample
from leadline.forecast.config import LightGbmConfig
from leadline.forecast.dataset import Dataset
from leadline.forecast.outputs import MOVE_OUTPUT, UP_OUTPUT
from leadline.forecast.tree_heaps import read_heaps
from leadline.native import _core
from leadline.runs.folder import TREES_FILE
from leadline.runtime.threads import core_count, thread_map

BASELINE = LightGbmConfig(trees=200, learning_rate=0.15, max_events=100_000)
_PATIENCE = 12  # trees
_HORIZONS_PER_LEAF, _MIN_LEAF = 5, 100
_OUTPUT_NAMES = {UP_OUTPUT: "p_up", MOVE_OUTPUT: "p_move"}


class Trees(nn.Module):
    """A booster for each logit, with the arrays of `TreeHeaps` on a device."""

    features: Tensor
    values: Tensor
    starts: Tensor

    def __init__(self, texts: Mapping[str, str]) -> None:
        super().__init__()
        self.texts, self.heaps = dict(texts), read_heaps(texts)
        for name in "features", "values", "starts":
            self.register_buffer(name, torch.from_numpy(getattr(self.heaps, name)), persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        """Returns the logits [..., horizons, 2] of unscaled features."""
        rows = inputs.reshape(-1, inputs.shape[-1]).contiguous()
        if inputs.is_cuda:
            from leadline.forecast import kernels

            logits = kernels.tree_logits(rows, self.features, self.values, self.starts)
        else:
            logits = torch.empty(len(rows), len(self.texts))
            trees = _core.Trees(rows.shape[1], self.heaps.features, self.heaps.values, self.heaps.starts.tolist())
            trees.run(rows.numpy(), logits.numpy())
        return logits.view(*inputs.shape[:-1], -1, 2)

    def files(self) -> dict[str, bytes]:
        return {TREES_FILE: json.dumps(self.texts, indent=0).encode()}


def fit_trees(data: Dataset, config: LightGbmConfig, seed: int, stop: threading.Event | None = None) -> Trees:
    """Fits on evenly spread training events and their mirror images, and stops early on the validation part."""
    import lightgbm

    features = without_levels(data.feature_set)
    undeclared = [columns[0] for columns in columns_by_feature(features).values() if len(columns) > 1]

    def with_mirror_image(rows: slice) -> tuple[Float32Array, NDArray[np.int8]]:
        x, labels = np.array(data.features[rows, : len(features)]), np.array(data.labels[rows])
        x[:, features.unread_columns] = 0
        mirrored = x * features.signs
        mirrored[:, undeclared] = np.nan  # so that a split on such a column tells of the real events alone
        return np.vstack([x, mirrored]), np.vstack([labels, np.where(np.abs(labels) == 1, -labels, labels)])

    train = subsample(data.split.train, config.max_events)
    parts = with_mirror_image(train), with_mirror_image(subsample(data.split.validation, config.max_events // 2 + 1))

    binning = threading.Lock()  # until it is binned, a sample is a copy of four times the size

    def stop_if_told(progress: Any) -> None:
        if stop and stop.is_set():
            raise CancelledError

    def fit(job: tuple[int, int]) -> str:
        h, output = job
        span = list(data.spans.values())[h] // train.step
        params = {
            "objective": "binary",
            "num_leaves": config.leaves,
            "max_depth": config.depth,
            "learning_rate": config.learning_rate,
            "feature_fraction": config.feature_share,
            "min_data_in_leaf": config.min_leaf or max(_HORIZONS_PER_LEAF * span, _MIN_LEAF),  # labels overlap
            **{"lambda_l2": 10, "max_bin": 63, "feature_pre_filter": False, "bin_construct_sample_cnt": 20_000},
            **{"seed": seed % 2**31, "deterministic": True, "force_col_wise": True, "verbose": -1},
            "num_threads": max(core_count() // (2 * len(jobs)), 1),
        }
        sets: list[lightgbm.Dataset] = []
        for x, labels in parts:
            known, happened = outcome_masks(labels[:, h], output)
            rows = np.r_[0, 0, np.flatnonzero(known)]  # one row with both outcomes, in case the sample has none
            outcomes, reference = np.r_[0, 1, happened[known]], sets[0] if sets else None
            with binning:
                sets.append(lightgbm.Dataset(x[rows], outcomes, reference=reference, params=params).construct())
        callbacks: list[Any] = [lightgbm.early_stopping(_PATIENCE, verbose=False), stop_if_told]
        return lightgbm.train(params, sets[0], config.trees, sets[1:], callbacks=callbacks).model_to_string()

    jobs = [(h, output) for h in range(len(data.horizons)) for output in (UP_OUTPUT, MOVE_OUTPUT)]
    names = [f"{_OUTPUT_NAMES[output]}_{data.horizons[h]}" for h, output in jobs]
    return Trees(dict(zip(names, thread_map(fit, jobs, len(jobs)), strict=True)))


@contextmanager
def fitting_baseline(data: Dataset, seed: int) -> Iterator[Future[Trees]]:
    """Fits the baseline on other threads while the block runs."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        try:
            yield thread.submit(fit_trees, data, BASELINE, seed, stop)
        finally:
            stop.set()
