"""Sizing a run to its data and to the free memory."""

import math
from dataclasses import dataclass

import torch

from leadline.forecast.config import ForecastConfig
from leadline.forecast.dataset import Dataset
from leadline.forecast.models import Network
from leadline.runs.settings import size_bytes
from leadline.runtime.console import format_bytes, note
from leadline.runtime.device import seeded, usable_bytes
from leadline.runtime.errors import LeadlineError, TrainingError

_EPOCHS = 24
_MIN_STEPS = 400
_STEPS_AN_EPOCH = 32  # the batch grows with the data to keep about this many
_MIN_LANES = 64  # a window holds about one independent outcome, so fewer lanes make a noisy gradient
_MAX_LANES = {"cpu": 64, "cuda": 1024}
_EVENTS_A_WINDOW_STEP = 1800  # the window doubles with the data, from 32 events to 256
RUN_UP_EVENTS, STRETCH_EVENTS = 1024, 7168  # of validation
_MAX_STRETCHES = {"cpu": 16, "cuda": 256}
_MIN_FUSED_EVENTS = 1 << 15  # a step; smaller runs are over before the kernels would be compiled
_SURE_TO_FIT = 256  # as each of a model's sizes
_MAX_SHARD_BYTES = 256 << 20  # as much is pinned on the host


@dataclass(frozen=True)
class TrainingPlan:
    lanes: int
    window: int
    steps: int
    validate_every: int
    shard_steps: int = 0  # how many steps a shard lasts, or 0 if the whole training part is on the device


def make_plan(data: Dataset, config: ForecastConfig, device: torch.device) -> TrainingPlan:
    given, events = config.train, data.split.train.stop
    window = given.window or (min(max(2 ** int(math.log2(events / _EVENTS_A_WINDOW_STEP)), 32), 256))
    suited = 2 ** round(math.log2(max(events / (_STEPS_AN_EPOCH * window), 1)))
    lanes = given.lanes or min(max(suited, _MIN_LANES), _MAX_LANES[device.type])

    # A large network may not fit, so it is made of sizes alone. PyTorch takes seconds to load the code for that.
    is_large = max(size for _, size in config.model if isinstance(size, int)) > _SURE_TO_FIT
    with torch.device("meta") if is_large else seeded(0, torch.device("cpu")):
        network = Network(config.model, data.feature_set.kind, data.spans)
    _check_controllers(config, network, len(data.horizons))
    if config.train.precision == "bf16" and not network.fuses:
        raise LeadlineError(
            "train.precision = bf16 serves ssm-cfc, ssm and cfc, at up to 128 channels, 16 states and 16 horizons. "
            "Leave it out."
        )
    lane_bytes = window * step_bytes_per_event(network) + _state_bytes(network)
    room = _free_bytes(data, network, device)
    # The data may take half of the GPU. On a CPU it stays in the cache's files, and takes nothing.
    allowed = size_bytes(given.data_memory) if given.data_memory else room / 2 if device.type == "cuda" else math.inf
    data_bytes = events * data.event_bytes
    shard_bytes = int(min(allowed / 2, _MAX_SHARD_BYTES)) if data_bytes > allowed else None
    room -= 2 * shard_bytes if shard_bytes is not None else data_bytes * (device.type == "cuda")
    if lanes * lane_bytes > room:
        if given.lanes or lane_bytes > room:
            raise TrainingError(
                f"A step of {lanes:,} lanes by {window:,} events needs about {lanes * lane_bytes / 1e9:,.1f} GB, and "
                f"{max(room, 0) / 1e9:,.1f} GB are free beside the data and the model. "
                "Lower train.lanes, train.window, or the model's sizes."
            )
        lanes = 2 ** int(math.log2(room / lane_bytes))
        note(f"Using {lanes} lanes, to fit the {room / 1e9:.1f} GB that are free.")

    steps_an_epoch = events / (lanes * window)
    steps = given.steps or max(round(_EPOCHS * steps_an_epoch), _MIN_STEPS)
    if (config.controllers.route_at or 0) >= steps:
        raise LeadlineError(f"controllers.route_at must lie before the last of the {steps:,} steps.")
    every = given.validate_every or max(min(round(steps_an_epoch / 2), 1000), 20)
    if shard_bytes is None:
        return TrainingPlan(lanes, window, steps, every)
    note(f"The training data takes {format_bytes(data_bytes)}, so it is brought to the device in shards.")
    return TrainingPlan(
        lanes, window, steps, every, max(shard_bytes // ((lanes + 1) // 2 * window * data.event_bytes), 1)
    )


def stretch_count(data: Dataset, device: torch.device) -> int:
    """How many stretches of the validation part are run side by side."""
    events = data.split.validation.stop - data.split.validation.start
    return min(-(-events // STRETCH_EVENTS), _MAX_STRETCHES[device.type])


def operand_type(
    network: Network, plan: TrainingPlan, config: ForecastConfig, device: torch.device
) -> torch.dtype | None:
    """Of the fused kernels, or None if this run does without them."""
    precision = config.train.precision or ("bf16" if plan.lanes * plan.window >= _MIN_FUSED_EVENTS else "tf32")
    return torch.bfloat16 if device.type == "cuda" and precision == "bf16" and network.fuses else None


def step_bytes_per_event(network: Network) -> int:
    """Activations and their gradients at the peak. The benchmark prints this beside the measured figure."""
    horizons, _, head = network.heads.main.shape
    return 4 * (300 + network.trunk.floats_per_event + horizons * (4 * head + 30))


def _state_bytes(network: Network) -> int:
    """Of one lane, with the copies that a step makes."""
    return 4 * 4 * sum(math.prod(shape) for shape in network.trunk.state_shapes)


def _check_controllers(config: ForecastConfig, network: Network, horizons: int) -> None:
    for name, least in ("balance", 3), ("smoothness", 2):
        if getattr(config.controllers, name) and horizons < least:
            note(f"The controller {name} has no effect with fewer than {least} horizons.")
    if config.controllers.routing and network.trunk.cfc is None:
        raise LeadlineError(f"Routing shares out a CfC's channels, and the model {config.model.name} has no CfC.")
    if config.controllers.routing and config.model.cell < horizons:
        raise LeadlineError(f"Routing needs a channel for each horizon. Set model.cell to {horizons} or more.")


def _free_bytes(data: Dataset, network: Network, device: torch.device) -> int:
    """For the training data and the steps."""
    model_bytes = 4 * 16 * sum(parameter.numel() for parameter in network.parameters())  # with the optimiser's copies
    if device.type != "cuda":
        return usable_bytes(device) - model_bytes
    validation_bytes = stretch_count(data, device) * (RUN_UP_EVENTS + STRETCH_EVENTS) * data.event_bytes
    return usable_bytes(device) - validation_bytes - model_bytes
