"""LightGBM's boosted trees: fitting them, and running them from their text with no need of that library."""

import json
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from leadline.data.market import Float32Array
from leadline.features.extra import columns_by_feature, without_levels
from leadline.forecast.baselines import MOVE_OUTPUT, UP_OUTPUT, outcome_masks, subsample
from leadline.forecast.config import LightGbmConfig
from leadline.forecast.dataset import Dataset
from leadline.native import _core
from leadline.runs.folder import TREES_FILE
from leadline.runtime.threads import core_count, thread_map

BASELINE = LightGbmConfig(trees=200, learning_rate=0.15, max_events=100_000)
_PATIENCE = 12  # trees
_HORIZONS_PER_LEAF, _MIN_LEAF = 5, 100
_OUTPUT_NAMES = {UP_OUTPUT: "p_up", MOVE_OUTPUT: "p_move"}


class Trees(nn.Module):
    """A booster for each logit. Its trees are padded to one depth and held as heaps, so that a walk needs no branch.

    Node 1 is the root, and node i has the children 2i and 2i + 1. `values` holds the thresholds, and then the leaves.
    """

    features: Tensor  # [trees, 2^depth]
    values: Tensor  # [trees, 2^(depth + 1)]
    starts: Tensor  # each booster's first tree, and the end

    def __init__(self, texts: Mapping[str, str]) -> None:
        """`texts` are LightGBM's models, in the order of the logits."""
        super().__init__()
        self.texts = dict(texts)
        boosters = [
            [_fields(tree) for tree in text.split("end of trees")[0].split("\nTree=")[1:]] for text in texts.values()
        ]
        trees = [tree for booster in boosters for tree in booster]
        self.leaves = sum(len(tree["leaf_value"]) for tree in trees)
        starts = np.cumsum([0, *map(len, boosters)], dtype=np.int32)
        for name, array in zip(("features", "values", "starts"), (*_heaps(trees), starts), strict=True):
            self.register_buffer(name, torch.from_numpy(array), persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        """Returns the logits [..., horizons, 2] of unscaled features."""
        rows = inputs.reshape(-1, inputs.shape[-1]).contiguous()
        if inputs.is_cuda:
            from leadline.forecast import kernels

            logits = kernels.tree_logits(rows, self.features, self.values, self.starts)
        else:
            logits = torch.empty(len(rows), len(self.texts))
            self.native(rows.shape[1]).run(rows.numpy(), logits.numpy())
        return logits.view(*inputs.shape[:-1], -1, 2)

    def native(self, inputs: int) -> _core.Trees:
        return _core.Trees(inputs, self.features.numpy(), self.values.numpy(), self.starts.tolist())

    def files(self) -> dict[str, bytes]:
        return {TREES_FILE: json.dumps(self.texts, indent=0).encode()}


def _fields(tree: str) -> dict[str, NDArray[np.float64]]:
    lines = re.findall(r"(?m)^(split_feature|threshold|left_child|right_child|leaf_value)=(.*)$", tree)
    return {name: np.array(numbers.split(), np.float64) for name, numbers in lines}


def _heaps(trees: Sequence[Mapping[str, NDArray[np.float64]]]) -> tuple[NDArray[np.int32], Float32Array]:
    """LightGBM numbers a tree's splits from 0, and writes a child that is the leaf i as ~i."""

    def padded(name: str) -> NDArray[np.float64]:
        table = np.zeros((len(trees), max(len(tree["leaf_value"]) for tree in trees)))
        for row, tree in zip(table, trees, strict=True):
            row[: len(tree[name])] = tree[name]
        return table

    feature, threshold, left, right, leaf = map(
        padded, ("split_feature", "threshold", "left_child", "right_child", "leaf_value")
    )
    row = np.arange(len(trees))[:, None]
    nodes = np.array([[-(len(tree["leaf_value"]) == 1)] for tree in trees])
    features, limits = [np.zeros(nodes.shape)], [np.zeros(nodes.shape)]
    while (is_split := nodes >= 0).any():
        at = row, nodes * is_split
        features.append(feature[at])
        limits.append(threshold[at])
        children = [np.where(is_split, side[at], nodes) for side in (left, right)]  # a leaf goes on as both
        nodes = np.stack(children, 2).reshape(len(trees), -1).astype(np.int64)
    exact = np.hstack(limits).clip(-1e38, 1e38)
    rounded = exact.astype(np.float32)  # and then down, so that a float32 compares as it does with the exact one
    rounded = np.where(rounded > exact, np.nextafter(rounded, np.float32(-np.inf)), rounded)
    return np.hstack(features).astype(np.int32), np.hstack([rounded, leaf[row, ~nodes].astype(np.float32)])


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
