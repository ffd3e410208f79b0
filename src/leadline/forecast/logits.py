"""The logits of a model and of its baselines, held where they are scored."""

from dataclasses import dataclass

import torch
from torch import Tensor

from leadline.data.market import Ints, Mask
from leadline.forecast.inference import Floats, collected
from leadline.forecast.model import ForecastModel
from leadline.runtime.console import note
from leadline.runtime.device import usable_bytes

PREDICTORS = "model", "logistic", "imbalance"
_SCORING_BYTES = 120  # an event, for the sorts and outcomes of one horizon


@dataclass(frozen=True)
class Logits:
    model: ForecastModel
    terms: Tensor  # [horizons, 2, events], before the factors
    linear: Tensor  # likewise
    top: Tensor  # [events], which the imbalance baseline reads

    def __getitem__(self, events: slice | Ints) -> "Logits":
        return Logits(self.model, self.terms[..., events], self.linear[..., events], self.top[events])

    def of(self, predictor: str, h: int, output: int) -> Tensor:
        if predictor == "imbalance":
            return self.model.linear.imbalance(self.top, h, output)
        linear = self.linear[h, output]
        return linear + float(self.model.factors[h, output]) * self.terms[h, output] if predictor == "model" else linear


def run_logits(model: ForecastModel, features: Floats, resets: Mask, first: int) -> Logits:
    """Of each event from `first` on. They stay on the model's device if it has room to score them."""

    def parts(inputs: Tensor, terms: Tensor) -> Tensor:
        return torch.cat([terms.flatten(2), model.linear(inputs).flatten(2), model.linear.top(inputs)[..., None]], 2)

    home, rows = model.device, 2 * model.factors.numel() + 1
    if home.type == "cuda" and (len(features) - first) * (8 * rows + _SCORING_BYTES) > usable_bytes(home):
        note("The forecasts do not fit on the GPU, so they are scored on the CPU.")
        home = torch.device("cpu")
    found = collected(model, features, resets, first, parts, rows, home)
    terms, linear = found[:-1].view(2, *model.factors.shape, -1)
    return Logits(model, terms, linear, found[-1])
