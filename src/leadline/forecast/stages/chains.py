"""A model as chains of the native stages in `native/nn/stages.hpp`, made from its stored weights without PyTorch.

A chain is first a tree of calls. A stream makes them in the extension, and an export writes them out as C++.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from leadline.data.market import Float32Array
from leadline.features.labels import Horizon
from leadline.features.sets import FeatureSet
from leadline.forecast.config import ModelConfig
from leadline.forecast.outputs import CLIP, OUTPUT_SIGNS, SIZE_OUTPUT, ExpectedMoveFit
from leadline.forecast.tree_heaps import TreeHeaps
from leadline.native import _core

if TYPE_CHECKING:
    from leadline.forecast.stages.python_stages import PythonStages

Weights = Mapping[str, Float32Array]  # by their names in model.safetensors
NATIVE_NETWORKS = "ssm-cfc", "ssm", "cfc", "gru"
_NORM_EPSILON = 1e-5


class Call:
    """A native function, and its arguments: numbers, arrays, other calls, and lists of those."""

    def __init__(self, function: str, *arguments: Any) -> None:
        self.function, self.arguments = function, arguments

    def make(self) -> Any:
        made = getattr(_core, self.function)(*map(_made, self.arguments))
        return made.stage() if isinstance(made, _core.Trees) else made


def _made(argument: Any) -> Any:
    if isinstance(argument, list):
        return list(map(_made, argument))
    if isinstance(argument, np.ndarray):
        return np.ascontiguousarray(argument)
    return argument.make() if isinstance(argument, Call) else argument


@dataclass(frozen=True)
class LiveModel:
    """All that a stream needs of a model."""

    chains: Sequence[Call]  # the sum of their outputs, and of any in Python, is the logits and the size
    python: "PythonStages | None"
    coefficients: Float32Array  # as `ExpectedMoveFit` gives them
    has_size_head: bool
    digest: bytes  # of the weights by value alone, so that renaming a layer does not strand saved states


def digest_of(weights: Weights, files: Iterable[bytes]) -> bytes:
    contents = [*(array.tobytes() for array in weights.values()), *files]
    return b"".join(sorted(hashlib.sha256(content).digest() for content in contents))


def output_factors(
    factors: Float32Array, fit: ExpectedMoveFit, horizons: Sequence[Horizon], outputs: int
) -> Float32Array:
    """Returns what the predictor's outputs count, as [horizons, outputs]. A size head counts only if it is used."""
    return np.column_stack([factors, fit.coefficients(horizons)[1] != 0])[:, :outputs]


def under(prefix: str, weights: Weights) -> Weights:
    return {name.removeprefix(prefix): array for name, array in weights.items() if name.startswith(prefix)}


def baseline_chain(weights: Weights, features: FeatureSet, *, is_added: bool) -> Call:
    """Returns the logistic baseline, with no weight unless the predictor adds to it."""
    logistic = under("linear.", weights)
    linear = Call("linear_stage", _dense(np.concatenate(logistic["weight"]), logistic["bias"].ravel()))
    return Call("Chain", [_scale(logistic, features), linear], np.full(logistic["bias"].size, is_added, np.float32))


def trees_chain(trees: TreeHeaps, features: FeatureSet, factors: Float32Array) -> Call:
    stage = Call("Trees", len(features), trees.features, trees.values, trees.starts.tolist())
    return Call("Chain", [stage], factors.ravel())


def network_chains(network: Weights, config: ModelConfig, features: FeatureSet, shares: Float32Array) -> list[Call]:
    """Returns one of `NATIVE_NETWORKS`, and its mirror image. `shares` multiplies its outputs."""
    shares = shares[:, : SIZE_OUTPUT + config.size_head]
    images: list[tuple[Any, Float32Array]] = [(1, shares)]
    if config.mirror:  # a signed feature is not centred, so its sign can change with its scale
        signs, output_signs = features.signs[: len(network["scaler.centre"])], np.array(OUTPUT_SIGNS, np.float32)
        images = [(1, shares / 2), (signs, shares * output_signs[: shares.shape[1]] / 2)]
    layers = [*_trunk(under("trunk.", network), config), _heads(under("heads.", network))]
    return [Call("Chain", [_scale(network, features, signs), *layers], own.ravel()) for signs, own in images]


def _dense(weight: Float32Array, bias: Float32Array | None = None) -> Call:
    return Call("Dense", weight, np.zeros(len(weight), np.float32) if bias is None else bias)


def _linear(weights: Weights, name: str) -> Call:
    return _dense(weights[f"{name}.weight"], weights.get(f"{name}.bias"))


def _scale(weights: Weights, features: FeatureSet, signs: Any = 1) -> Call:
    return Call("scale_stage", len(features), weights["scaler.centre"], weights["scaler.inverse_scale"] * signs, CLIP)


def _trunk(trunk: Weights, config: ModelConfig) -> list[Call]:
    stages = [Call("embedding_stage", _linear(trunk, "embedding"))] if config.embedding else []
    if config.name == "gru":
        cell = under("recurrent.cell.", trunk)
        stages.append(Call("gru_stage", *(_dense(cell[f"weight_{own}"], cell[f"bias_{own}"]) for own in ("ih", "hh"))))
    else:
        stages = [Call("gate_stage", _linear(trunk, "gate.score")), *stages, *_state_space_and_cfc(trunk, config)]
    return [*stages[:-1], Call("skip_stage", stages[-1])] if config.skip and config.name != "ssm" else stages


def _state_space_and_cfc(trunk: Weights, config: ModelConfig) -> Iterator[Call]:
    if config.name != "cfc":
        for name in "first", "second":
            layer = under(f"{name}.", trunk)
            weight, bias = np.vstack([layer["w_a.weight"], layer["w_b.weight"]]), layer["w_a.bias"]
            gates = _dense(weight, np.pad(bias, (0, len(bias))))
            yield Call("state_space_stage", _linear(layer, "w_in"), gates, _linear(layer, "w_c"))
            yield Call("norm_stage", trunk[f"{name}_norm.weight"], trunk[f"{name}_norm.bias"], _NORM_EPSILON)
        if config.pool:
            yield Call("pool_stage", trunk["pool.query"], trunk["pool.decay_logit"].item())
    if config.name != "ssm":
        rate = -np.expm1(-np.exp(-trunk["cell.log_tau"].astype(np.float64)))
        yield Call("cfc_stage", _linear(trunk, "cell.w"), _dense(trunk["cell.r"]), rate.astype(np.float32))


def _heads(heads: Weights) -> Call:
    """Each head reads out its gates and then its main values, with W2 folded in."""
    weights = (np.hstack([heads["gate"], heads["main"]]).astype(np.float64) @ heads["w2"]).astype(np.float32)
    biases = np.hstack([heads[name].reshape(len(weights), -1) for name in ("gate_bias", "main_bias")])
    return Call("heads_stage", _linear(heads, "w1"), list(map(_dense, weights, biases)), _linear(heads, "skip"))
