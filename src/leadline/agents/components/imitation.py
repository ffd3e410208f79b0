"""Starting from a strategy: a small network learns to act as it did, and the agent learns where to differ."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from leadline.agents.components.base import Component, Context, LearnerView
from leadline.training.telemetry import Gauge

_UPDATES, _BATCH_SIZE, _LEARNING_RATE, _WEIGHT_DECAY = 1500, 256, 5e-3, 0.3
_MIN_LOG_PROB = math.log(0.01)  # so that no choice is out of the agent's reach
_FINAL_WEIGHT = 0.003


class Imitation(Component):
    """Adds the imitated strategy's log-probabilities to the choices' scores. Against Q-values, their weight fades.

    It sees the market and the position. Given its open orders too, it would only learn to repeat its last action.
    """

    on_policy = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._inputs, width = context.names.index("position") + 1, context.width
        shapes = (width, self._inputs + 1), (width, width + 1), (context.action_mask().numel(), width + 1)
        self.first, self.second, self.head = (nn.Buffer(torch.zeros(shape)) for shape in shapes)  # the bias is last
        self.weight = nn.Buffer(torch.ones(()))
        self.logit_mask = nn.Buffer(context.action_mask().log().clamp(min=-1e4), persistent=False)
        self.gauges = [Gauge("imitation_weight", "imitation", initial=1)]

    def _log_probs(self, x: Tensor, *layers: Tensor) -> Tensor:
        for index, layer in enumerate(layers):
            x = functional.linear(x.relu() if index else x, layer[:, :-1], layer[:, -1])
        return (torch.unflatten(x, -1, self.logit_mask.shape) + self.logit_mask).log_softmax(-1)

    def fit(self, inputs: Tensor, actions: Tensor) -> None:
        """Learns the actions, [events, branches], from the market's inputs and then the position."""
        stored = self.first, self.second, self.head
        layers = [(torch.randn_like(layer) / (3 * layer.shape[1]) ** 0.5).requires_grad_() for layer in stored]
        optimizer = torch.optim.AdamW(layers, weight_decay=_WEIGHT_DECAY)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, _UPDATES)
        # A strategy seldom changes its action. Those events get half of each batch, and weights that undo the bias.
        changes = (actions != actions.roll(1, 0)).any(1)
        groups = [rows for rows in (changes.nonzero()[:, 0], (~changes).nonzero()[:, 0]) if len(rows)]
        weights = inputs.new_tensor([len(rows) / len(inputs) for rows in groups])
        for _ in range(_UPDATES):
            batch = torch.stack([rows[torch.randint_like(rows[:1].expand(_BATCH_SIZE), len(rows))] for rows in groups])
            log_probs = self._log_probs(inputs[batch], *layers).gather(-1, actions[batch][..., None])
            optimizer.zero_grad()
            (-log_probs.mean((1, 2, 3)) @ weights).backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            schedule.step()
        for buffer, layer in zip(stored, layers, strict=True):
            buffer.copy_(layer.detach())
        self.weight.fill_(1)

    def on_round_start(self, learner: LearnerView) -> None:
        self.weight.copy_(self.telemetry["imitation_weight"].copy_(_FINAL_WEIGHT ** self.telemetry["progress"]))

    def adjust_scores(self, scores: Tensor, features: Tensor, stacked_obs: Tensor, *, exploring: bool) -> Tensor:
        inputs = self.context.latest_obs(stacked_obs)[..., : self._inputs]
        log_probs = self._log_probs(inputs, self.first, self.second, self.head)
        return torch.addcmul(scores, log_probs.clamp(min=_MIN_LOG_PROB), self.weight)
