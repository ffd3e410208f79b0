"""The layers under every head: two plain ones, and the encoders that were chosen."""

from collections.abc import Iterable

from torch import Tensor, nn

from leadline.agents.components.base import Component, Context, Encoder


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda:
            from leadline.agents import kernels

            return kernels.linear(x, self.weight, self.bias)
        return super().forward(x)


class Trunk(nn.Module):
    """An encoder of the stage `inputs` changes [batch, history, inputs], and one of `time` [batch, history, width].

    Only the newest step goes on to the second layer, and to those of `top`.
    """

    def __init__(self, context: Context, parts: Iterable[Component]) -> None:
        super().__init__()
        self._shape = context.history, context.inputs
        self.first, self.second = Linear(context.inputs, context.width), Linear(context.width, context.width)
        self._encoders = [own for own in parts if isinstance(own, Encoder)]  # the network owns them

    def forward(self, stacked: Tensor) -> Tensor:
        """From [..., history * inputs] to [..., width]."""
        window = stacked.reshape(-1, *self._shape)
        x = self._through("time", self.first(self._through("inputs", window, window)).relu(), window)
        x = x.squeeze(1) if x.shape[1] == 1 else x[:, -1]
        return self._through("top", self.second(x).relu(), window).view(*stacked.shape[:-1], -1)

    def _through(self, stage: str, x: Tensor, window: Tensor) -> Tensor:
        for encoder in self._encoders:
            if encoder.stage == stage:
                x = encoder.encode(x, window)
        return x
