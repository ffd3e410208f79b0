"""A user's torch module as a trunk. It knows nothing of resets, and lays out its state as it likes."""

import copy
import inspect
import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from leadline.forecast.config import ModelConfig
from leadline.forecast.models.base import Trunk
from leadline.forecast.predictor import State
from leadline.runtime.messages import LeadlineError
from leadline.runtime.plugins import REGISTERED

_PROBE_STEPS = 272  # more than a window of training
_CUTS = 0, 1, 2, 7, 30, 200, _PROBE_STEPS


class OwnTrunk(Trunk):
    """The state starts with a flag that is 0 until a sequence has begun. The module's parts follow, batch first."""

    is_capturable = False

    def __init__(self, config: ModelConfig, inputs: int, longest_span: int) -> None:
        super().__init__(config, inputs, longest_span)
        self._name, self._inputs = config.name, inputs
        self.module = REGISTERED["model"][config.name](inputs)
        if not isinstance(self.module, nn.Module):
            raise self._error(f"its factory must give a torch.nn.Module, not a {type(self.module).__name__}")
        try:
            inspect.signature(self.module.forward).bind("inputs", "state")
        except TypeError:
            raise self._error("its module must take (inputs, state)") from None
        with torch.no_grad():
            (hidden, state), (_, wider) = (self._call(torch.zeros(batch, 5, inputs), None) for batch in (2, 3))
        self._first_state = state  # as a pattern of its layout
        self._batch_axes: dict[int, int] = {}  # by the index of each tensor among the leaves
        self.state_shapes = [(1,)]
        for index, (part, other) in enumerate(zip(pytree.tree_leaves(state), pytree.tree_leaves(wider), strict=True)):
            if part is None:
                continue
            axes = [at for at, size in enumerate(getattr(part, "shape", ())) if size != other.shape[at]]
            if len(axes) != 1:
                raise self._error(
                    "each part of its state must be a tensor with one axis for the batch. Try batch_first=True"
                )
            self._batch_axes[index] = axes[0]
            self.state_shapes.append(tuple(part.movedim(axes[0], 0).shape[1:]))
        self.width = hidden.shape[-1]
        self.floats_per_event = 16 * sum(weight.shape[0] for weight in self.parameters() if weight.dim() > 1)

    def forward(self, x: Tensor, reset: Tensor, state: State) -> tuple[Tensor, State]:
        """Cuts the steps wherever a sequence starts afresh, and gives the module no state for that sequence."""
        reset = torch.cat([reset[:, :1] | (state[0] == 0), reset[:, 1:]], 1)
        cuts = sorted({0, x.shape[1], *reset.any(0).nonzero()[:, 0].tolist()})
        pieces, parts = [], state[1:]
        for start, stop in pairwise(cuts):
            steps, is_fresh = x[:, start:stop], reset[:, start]
            results = self._run(steps, None if is_fresh.all() else parts)
            if is_fresh.any() and not is_fresh.all():
                rows = is_fresh.nonzero()[:, 0]
                results = [
                    old.index_copy(0, rows, new) for old, new in zip(results, self._run(steps[rows], None), strict=True)
                ]
            pieces.append(results[0])
            parts = tuple(results[1:])
        return torch.cat(pieces, 1), (torch.ones_like(state[0]), *parts)

    @torch.no_grad()
    def check(self) -> None:
        """Raises unless each output depends only on its own sequence's past, however the steps are cut into calls."""
        probe = copy.deepcopy(self)
        generator = torch.Generator().manual_seed(0)
        for weight in probe.parameters():  # a path whose weights start at zero would otherwise hide
            weight.add_(0.05 * torch.randn(weight.shape, generator=generator))
        x, other = torch.randn(2, 3, _PROBE_STEPS, self._inputs, generator=generator)

        def differs(first: Tensor, second: Tensor) -> bool:
            return not torch.allclose(first, second, rtol=1e-3, atol=1e-4 * float(first.abs().max()))

        def whole(inputs: Tensor) -> Tensor:
            return probe._call(inputs, None)[0]

        hidden = whole(x)
        if not hidden.isfinite().all() or differs(hidden, whole(x)):
            raise self._error("in eval mode it must give the same finite result each time")
        if differs(hidden[0], whole(torch.cat([x[:1], other[1:]]))[0]):
            raise self._error("one sequence's result depends on the others in the batch. Inputs are batch first")
        for known in _CUTS[1:-1]:
            if differs(hidden[:, :known], whole(torch.cat([x[:, :known], other[:, known:]], 1))[:, :known]):
                raise self._error("it looks ahead: an output changed when only later inputs did")
        pieces, parts = [], None
        for start, stop in pairwise(_CUTS):
            piece, *parts = probe._run(x[:, start:stop], parts)
            if [tuple(part.shape[1:]) for part in parts] != self.state_shapes[1:]:
                raise self._error("its state must have the same shape after any number of steps")
            pieces.append(piece)
        if differs(hidden, torch.cat(pieces, 1)):
            raise self._error(
                "its result in chunks differs from that in one call. Carry all that it remembers in state"
            )

    def _run(self, x: Tensor, parts: Sequence[Tensor] | None) -> list[Tensor]:
        """Returns the hidden values, and then the parts of the next state."""
        state, (leaves, structure) = None, pytree.tree_flatten(self._first_state)
        if parts is not None:
            for (index, axis), part in zip(self._batch_axes.items(), parts, strict=True):
                leaves[index] = part.movedim(0, axis).to(leaves[index].dtype).contiguous()
            state = pytree.tree_unflatten(leaves, structure)
        hidden, state = self._call(x, state)
        leaves = pytree.tree_leaves(state)
        return [hidden, *(leaves[index].movedim(axis, 0).float() for index, axis in self._batch_axes.items())]

    def _call(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "RNN module weights")  # they lie in the optimiser's one buffer
            result = self.module.train(torch.is_grad_enabled())(x.contiguous(), state)
        is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Tensor)
        if not (is_pair and result[0].dim() == 3 and result[0].shape[:2] == x.shape[:2]):
            raise self._error("it must return (hidden, state), with hidden as [batch, steps, width]")
        return result[0], result[1]

    def _error(self, problem: str) -> LeadlineError:
        return LeadlineError(f"The model {self._name}: {problem}.")
