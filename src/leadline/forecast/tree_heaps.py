"""Reading LightGBM's text into heaps, with no need of that library or of PyTorch."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from leadline.data.market import Float32Array


class TreeHeaps(NamedTuple):
    """Boosters whose trees are padded to one depth and held as heaps, so that a walk needs no branch.

    Node 1 is the root, and node i has the children 2i and 2i + 1. `values` holds the thresholds, and then the leaves.
    """

    features: NDArray[np.int32]  # [trees, 2^depth]
    values: Float32Array  # [trees, 2^(depth + 1)]
    starts: NDArray[np.int32]  # each booster's first tree, and the end
    leaves: int


def read_heaps(texts: Mapping[str, str]) -> TreeHeaps:
    """`texts` are LightGBM's models, in the order of the logits."""
    boosters = [list(map(_fields, text.split("end of trees")[0].split("\nTree=")[1:])) for text in texts.values()]
    trees = [tree for booster in boosters for tree in booster]
    starts = np.cumsum([0, *map(len, boosters)], dtype=np.int32)
    return TreeHeaps(*_heaps(trees), starts, sum(len(tree["leaf_value"]) for tree in trees))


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
