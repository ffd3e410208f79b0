"""Sizing a run to its data and to the free memory."""

import math
from dataclasses import dataclass

import torch

from leadline.forecast.config import ForecastConfig
from leadline.forecast.controllers import check_controllers
from leadline.forecast.dataset import Dataset
from leadline.forecast.models import Network
from leadline.runs.settings import size_bytes
from leadline.runtime.console import format_bytes, note
from leadline.runtime.device import seeded, usable_bytes
from leadline.runtime.errors import LeadlineError, TrainingError

_EPOCHS = 24
_MIN_STEPS = 400
_STEPS_PER_EPOCH = 32  # the batch grows with the data to keep about this many
_MIN_BATCH_SIZE = 64  # a window holds about one independent outcome, so fewer make a noisy gradient
_MAX_BATCH_SIZE = {"cpu": 64, "cuda": 1024}
_EVENTS_PER_WINDOW_EVENT = 1800  # the window doubles with the data, from 32 events to 256
BURN_IN_EVENTS, VALIDATION_EVENTS = 1024, 7168  # of each sequence that validation runs
_MAX_VALIDATION_BATCH_SIZE = {"cpu": 16, "cuda": 256}
_MIN_FUSED_EVENTS = 1 << 15  # per step; smaller runs are over before the kernels would be compiled
_SURE_TO_FIT = 256  # as each of a model's sizes
_MAX_SHARD_BYTES = 256 << 20  # as much is pinned on the host


@dataclass(frozen=True)
class TrainingPlan:
    """The sizes that a run trains with. Checkpoints and metrics.json store them by these names."""

    lanes: int  # the batch size, as `train.lanes`
    window: int
    steps: int
    validate_every: int
    shard_steps: int = 0  # how many steps a shard lasts, or 0 if the whole training part is on the device


def make_plan(data: Dataset, config: ForecastConfig, device: torch.device) -> TrainingPlan:
    """Chooses the sizes that the settings leave open. Raises if the run cannot work."""
    train, events = config.train, data.split.train.stop
    # A large network may not fit, so it is made of shapes alone. PyTorch takes seconds to load the code for that.
    is_large = max(size for _, size in config.model if isinstance(size, int)) > _SURE_TO_FIT
    with torch.device("meta") if is_large else seeded(0, torch.device("cpu")):
        network = Network(config.model, data.feature_set.kind, data.spans)
    if train.precision == "bf16" and not network.fuses:
        raise LeadlineError(
            "train.precision = bf16 serves ssm-cfc, ssm and cfc, at up to 128 channels, 16 states and 16 horizons. "
            "Leave it out."
        )

    # The data may take half of the GPU. On a CPU it stays in the cache's files, and takes nothing.
    free, data_bytes, on_gpu = _free_bytes(data, network, device), events * data.event_bytes, device.type == "cuda"
    allowed = size_bytes(train.data_memory) if train.data_memory else free / 2 if on_gpu else math.inf
    sharded = data_bytes > allowed
    shard_bytes = int(min(allowed / 2, _MAX_SHARD_BYTES))
    free -= 2 * shard_bytes if sharded else data_bytes if on_gpu else 0

    window = train.window or min(max(2 ** int(math.log2(events / _EVENTS_PER_WINDOW_EVENT)), 32), 256)
    preferred = 2 ** round(math.log2(max(events / (_STEPS_PER_EPOCH * window), 1)))
    batch_size = train.lanes or min(max(preferred, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE[device.type])
    batch_size = _fit_batch(network, batch_size, window, free, may_shrink=not train.lanes)

    steps_per_epoch = events / (batch_size * window)
    steps = train.steps or max(round(_EPOCHS * steps_per_epoch), _MIN_STEPS)
    check_controllers(config.controllers, network, len(data.horizons), steps)
    validate_every = train.validate_every or max(min(round(steps_per_epoch / 2), 1000), 20)
    if not sharded:
        return TrainingPlan(batch_size, window, steps, validate_every)
    note(f"The training data takes {format_bytes(data_bytes)}, so it is brought to the device in shards.")
    batch_bytes = (batch_size + 1) // 2 * window * data.event_bytes  # a window and its mirror image share their rows
    return TrainingPlan(batch_size, window, steps, validate_every, max(shard_bytes // batch_bytes, 1))


def validation_batch_size(data: Dataset, device: torch.device) -> int:
    events = data.split.validation.stop - data.split.validation.start
    return min(-(-events // VALIDATION_EVENTS), _MAX_VALIDATION_BATCH_SIZE[device.type])


def operand_type(
    network: Network, plan: TrainingPlan, config: ForecastConfig, device: torch.device
) -> torch.dtype | None:
    """Returns the type that the fused kernels multiply in, or None if this run does without them."""
    precision = config.train.precision or ("bf16" if plan.lanes * plan.window >= _MIN_FUSED_EVENTS else "tf32")
    return torch.bfloat16 if device.type == "cuda" and precision == "bf16" and network.fuses else None


def step_bytes_per_event(network: Network) -> int:
    """Estimates the activations and their gradients at the peak. The benchmark prints this beside the measurement."""
    horizons, _, head = network.heads.main.shape
    return 4 * (300 + network.trunk.floats_per_event + horizons * (4 * head + 30))


def _fit_batch(network: Network, batch_size: int, window: int, free: int, *, may_shrink: bool) -> int:
    """Returns the batch size, or a smaller power of two if it would not fit in `free` bytes."""
    state_bytes = 4 * 4 * sum(math.prod(shape) for shape in network.trunk.state_shapes)  # with a step's copies
    window_bytes = window * step_bytes_per_event(network) + state_bytes
    if batch_size * window_bytes <= free:
        return batch_size
    if not may_shrink or window_bytes > free:
        raise TrainingError(
            f"A batch of {batch_size:,} windows of {window:,} events needs about "
            f"{batch_size * window_bytes / 1e9:,.1f} GB, and {max(free, 0) / 1e9:,.1f} GB are free beside the data and "
            "the model. Lower train.lanes, train.window, or the model's sizes."
        )
    batch_size = 1 << int(math.log2(free / window_bytes))
    note(f"Using a batch size (train.lanes) of {batch_size}, to fit the {free / 1e9:.1f} GB that are free.")
    return batch_size


def _free_bytes(data: Dataset, network: Network, device: torch.device) -> int:
    """Returns the memory that is left for the training data and the steps."""
    model_bytes = 4 * 16 * sum(parameter.numel() for parameter in network.parameters())  # with the optimiser's copies
    if device.type != "cuda":
        return usable_bytes(device) - model_bytes
    validation_bytes = validation_batch_size(data, device) * (BURN_IN_EVENTS + VALIDATION_EVENTS) * data.event_bytes
    return usable_bytes(device) - validation_bytes - model_bytes
