"""A run's batches: sizing them to the data and the free memory, and bringing their events to the device.

Each row of the batch runs through the training part and then through its mirror image, a window at a time. If the part
fits, all of it is held on the device. If not, the device holds two shards, each with every row's next few windows, and
one is refilled while the other is used. Both ways give the same batches.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leadline.features.extra import extra_of
from leadline.features.labels import UNKNOWN
from leadline.forecast.config import NETWORKS, ForecastConfig
from leadline.forecast.controllers import check_controllers
from leadline.forecast.dataset import UNKNOWN_SIZE, Dataset
from leadline.forecast.models import Network
from leadline.runs.settings import size_bytes
from leadline.runtime.device import seeded, usable_bytes
from leadline.runtime.messages import LeadlineError, TrainingError, format_bytes, note
from leadline.runtime.threads import chunks, thread_map
from leadline.runtime.transfers import as_tensor, record_event, to_device

_VALIDATIONS = 48  # in a run that does not stop early
_MIN_STEPS = 400
_STEPS_PER_EPOCH = 32  # the batch grows with the data to keep about this many
_MIN_BATCH_SIZE = 64  # a window holds about one independent outcome, so fewer make a noisy gradient
_MAX_BATCH_SIZE = {"cpu": 64, "cuda": 1024}
_EVENTS_PER_WINDOW_EVENT = 1800  # the window doubles with the data, from 32 events to 256
_BURN_IN_EVENTS, _VALIDATION_EVENTS = 1024, 7168  # of each sequence that validation runs
_MAX_VALIDATION_BATCH_SIZE = {"cpu": 16, "cuda": 256}
_MAX_SMALL_SIZE = 256  # a model with no size above this is sure to fit in memory
_MAX_SHARD_BYTES = 256 << 20  # as much is pinned on the host
_STRIPS_PER_THREAD = 128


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
    is_large = max(size for _, size in config.model if isinstance(size, int)) > _MAX_SMALL_SIZE
    with torch.device("meta") if is_large and config.model.name in NETWORKS else seeded(0, torch.device("cpu")):
        network = Network(config.model, data.feature_set.kind, data.spans, extra_of(data.feature_set))
    if train.precision == "bf16" and not network.supports_fused:
        raise LeadlineError(
            "train.precision = bf16 serves ssm-cfc, ssm and cfc, at up to 128 channels and 16 states. Leave it out."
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
    steps = train.steps or max(round(train.epochs * steps_per_epoch), _MIN_STEPS)
    check_controllers(config.controllers, network, len(data.horizons), steps)
    interval = max(min(steps, train.epochs * steps_per_epoch) / _VALIDATIONS, steps_per_epoch / 2)
    validate_every = train.validate_every or max(min(round(interval), 1000), 20)
    if not sharded:
        return TrainingPlan(batch_size, window, steps, validate_every)
    note(f"The training data takes {format_bytes(data_bytes)}, so it is brought to the device in shards.")
    batch_bytes = (batch_size + 1) // 2 * window * data.event_bytes  # a window and its mirror image share their rows
    return TrainingPlan(batch_size, window, steps, validate_every, max(shard_bytes // batch_bytes, 1))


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
            "the model. Lower the batch size (train.lanes), train.window, or the model's sizes."
        )
    batch_size = 1 << int(math.log2(free / window_bytes))
    note(f"Using a batch size (train.lanes) of {batch_size}, to fit the {free / 1e9:.1f} GB that are free.")
    return batch_size


def _free_bytes(data: Dataset, network: Network, device: torch.device) -> int:
    """Returns the memory that is left for the training data and the steps."""
    model_bytes = 4 * 16 * sum(parameter.numel() for parameter in network.parameters())  # with the optimiser's copies
    if device.type != "cuda":
        return usable_bytes(device) - model_bytes
    validation_events = _validation_batch_size(data, device) * (_BURN_IN_EVENTS + _VALIDATION_EVENTS)
    return usable_bytes(device) - validation_events * data.event_bytes - model_bytes


class BatchSampler:
    def __init__(self, data: Dataset, plan: TrainingPlan, device: torch.device, *, with_sizes: bool = False) -> None:
        self._events, self._plan = data.split.train.stop, plan
        columns = data.features, data.resets, data.labels, *([data.sizes] if with_sizes else [])
        self._host: list[NDArray[Any]] = [array[: self._events] for array in columns]
        self._signs = torch.from_numpy(data.feature_set.signs).to(device)
        self._offsets = torch.arange(plan.window, device=device)

        # One row starts somewhere in each equal share of the data, and its twin in the mirror image. With both
        # in one batch, whatever the price happened to drift cancels out of the gradient.
        self._pairs = (plan.lanes + 1) // 2
        positions = torch.arange(self._pairs) + torch.rand(self._pairs, dtype=torch.float64)
        starts = (positions * self._events / self._pairs).long()
        self.starts = torch.cat([starts, starts + self._events])[: plan.lanes].to(device)
        self.batches_taken = torch.zeros((), dtype=torch.int64, device=device)

        if plan.shard_steps:
            self._strip = plan.shard_steps * plan.window  # the events that one shard holds for a row and its twin
            self._strip_starts = (torch.arange(plan.lanes, device=device) % self._pairs * self._strip)[:, None]
            rows = 2 * self._pairs * self._strip
            self.resident = [as_tensor(array).new_zeros(rows, *array.shape[1:], device=device) for array in self._host]
        else:
            self.resident = [to_device(column, device) for column in self._host]

    def next(self) -> tuple[Tensor, ...]:
        """Returns the features, resets, labels and any sizes of each row's next window."""
        window, shard_steps = self._plan.window, self._plan.shard_steps
        positions = (self.starts[:, None] + (self.batches_taken * window + self._offsets)) % (2 * self._events)
        if shard_steps:
            half = self.batches_taken // shard_steps % 2 * self._pairs * self._strip
            rows = self._strip_starts + (half + self.batches_taken % shard_steps * window + self._offsets)
        else:
            rows = positions % self._events
        self.batches_taken += 1
        mirrored = (positions >= self._events)[..., None]
        # In a byte, the negative of an unknown size is itself.
        sizes = [torch.where(mirrored, -(taken := column[rows]), taken) for column in self.resident[3:]]
        if rows.is_cuda:
            from leadline.forecast import kernels

            return *kernels.gathered(self.resident[:3], rows, mirrored, self._signs), *sizes
        features, resets, labels = (column[rows] for column in self.resident[:3])
        return (
            torch.where(mirrored, features * self._signs, features),
            resets,  # event 0 starts a segment, so state never passes into or out of the mirror image
            torch.where(mirrored & (labels != UNKNOWN), -labels, labels),
            *sizes,
        )

    @contextmanager
    def feeding(self, step: Callable[[], None]) -> Iterator[Callable[[], None]]:
        """Yields `step`, made to wait for its shard. Capture it first: a copy in flight would break the capture."""
        if not self._plan.shard_steps:
            yield step
            return
        shard_steps, taken = self._plan.shard_steps, int(self.batches_taken)
        loader = _ShardLoader(self._host, self.resident, self.starts[: self._pairs].tolist(), self._strip)
        with ThreadPoolExecutor(1) as thread:
            loading = thread.submit(loader.load, taken // shard_steps, record_event(self.starts.device))
            ready = -1  # the last shard that has arrived

            def fed_step() -> None:
                nonlocal taken, loading, ready
                if taken // shard_steps > ready:
                    loading.result()
                    ready = taken // shard_steps
                    loading = thread.submit(loader.load, ready + 1, record_event(self.starts.device))
                step()
                taken += 1

            yield fed_step


class _ShardLoader:
    """Copies shards from the cache into pinned memory, and from there to the device on a stream of its own."""

    def __init__(self, host: list[NDArray[Any]], resident: list[Tensor], starts: list[int], strip: int) -> None:
        self._host, self._starts, self._strip = host, starts, strip
        self._halves = [column.chunk(2) for column in resident]
        device = resident[0].device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
        pinned = self._stream is not None
        self._staged = [torch.empty(half.shape, dtype=half.dtype, pin_memory=pinned) for half, _ in self._halves]

    def load(self, shard: int, steps_done: torch.cuda.Event | None) -> None:
        def stage(pairs: slice) -> None:
            for column, staged in zip(self._host, self._staged, strict=True):
                strips = staged.numpy().reshape(len(self._starts), self._strip, *column.shape[1:])
                for start, strip in zip(self._starts[pairs], strips[pairs], strict=True):
                    event, filled = (start + shard * self._strip) % len(column), 0
                    while filled < self._strip:  # wrapping at the end of the data, as often as it takes
                        rows = column[event : event + self._strip - filled]
                        strip[filled : filled + len(rows)] = rows
                        event, filled = 0, filled + len(rows)

        thread_map(stage, chunks(len(self._starts), _STRIPS_PER_THREAD))
        if self._stream and steps_done:
            self._stream.wait_event(steps_done)  # they may still be reading this half
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for halves, staged in zip(self._halves, self._staged, strict=True):
                halves[shard % 2].copy_(staged, non_blocking=True)
        if self._stream:
            self._stream.synchronize()


def _validation_batch_size(data: Dataset, device: torch.device) -> int:
    events = data.split.validation.stop - data.split.validation.start
    return min(-(-events // _VALIDATION_EVENTS), _MAX_VALIDATION_BATCH_SIZE[device.type])


def validation_chunks(
    data: Dataset, plan: TrainingPlan, device: torch.device, *, with_sizes: bool = False
) -> list[tuple[Tensor, ...]]:
    """Returns the features, resets, labels and any sizes that training validates on, in chunks of steps.

    For speed, many sequences run side by side, each after a burn-in that warms its state. The scores in a run's
    metrics do not come from here: they run every segment from its start.
    """
    part, batch_size = data.split.validation, _validation_batch_size(data, device)
    length = part.stop - part.start
    offsets = np.arange(-min(_BURN_IN_EVENTS, part.start), min(length // batch_size, _VALIDATION_EVENTS))
    events = part.start + np.arange(batch_size)[:, None] * length // batch_size + offsets
    labels = np.where(offsets[:, None] < 0, np.int8(UNKNOWN), data.labels[events])
    sizes = [np.where(offsets[:, None] < 0, np.int8(UNKNOWN_SIZE), data.sizes[events])] if with_sizes else []
    arrays = data.features[events], data.resets[events], labels, *sizes
    columns = [torch.from_numpy(array).to(device) for array in arrays]
    steps = max(plan.lanes * plan.window // batch_size, 1)  # no larger than a training step, which is known to fit
    return list(zip(*(torch.split(column, steps, 1) for column in columns), strict=True))
