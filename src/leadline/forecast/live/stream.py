"""A live forecaster for one instrument. Its `step` is native, with no Python between the caller and the arithmetic."""

import copy
import hashlib
import json
import struct
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import safetensors.numpy
import torch

from leadline.data.market import Market, Mask
from leadline.features.labels import Horizon
from leadline.forecast.inference import Floats
from leadline.forecast.live.chains import is_native, native_chains
from leadline.forecast.live.feed import STATUSES, StreamSpec, refuse_pickling, replayed, warn_of
from leadline.forecast.model import ForecastModel
from leadline.native import _core
from leadline.runtime.device import default_precision
from leadline.runtime.errors import LeadlineError

_MAGIC, _STATE_VERSION = b"leadline", 1
_HEADER = struct.Struct("<8sI32s32s")  # then the version, and digests of the stream's identity and of the body


class Stream(_core.Stream):
    """What `Forecaster.stream` returns. docs/live.md says what each kind of update gives.

    live = model.stream()
    live.warm_up(earlier_today)
    p_up = live.step(ts, bid_px, bid_sz, ask_px, ask_sz)
    """

    def __init__(self, source: StreamSpec) -> None:
        model = copy.deepcopy(source.model).cpu()
        self._source, self._in_python = replace(source, model=model), _PyTorchNetworks(model)
        in_python = self._in_python.step if self._in_python.networks else None
        super().__init__(source.new_feed(), native_chains(model), in_python, warn_of)
        identity = hashlib.sha256(json.dumps(source.units).encode())
        # By value alone, so that renaming a layer does not strand saved states.
        for digest in sorted(hashlib.sha256(own.numpy().tobytes()).digest() for own in model.state_dict().values()):
            identity.update(digest)
        self._identity = identity.digest()

    __reduce__ = refuse_pickling

    def __repr__(self) -> str:
        return f"<Stream at horizons {list(self.horizons)}: {self.status}>"

    @property
    def horizons(self) -> tuple[Horizon, ...]:
        return self._source.model.horizons

    @property
    def status(self) -> str:
        """What the last call made of its update, such as "new", "unchanged" or "crossed"."""
        return STATUSES[self._feed.status]

    def reset(self) -> None:
        """Forget everything, the clock too. Call it at a halt, a roll, or when updates were lost."""
        self._feed.reset()

    def warm_up(self, market: Market) -> None:
        """Reset, then take in the market's last segment, so that the next `step` goes on from its end."""
        self._source.require_suits(market)
        deque(self._replay(market), maxlen=0)

    def _replay(self, market: Market, events: range | None = None) -> Iterator[Floats]:
        """What `step` would give at each event of a segment, in chunks of [events, horizons, 2]."""
        last = np.full((1, 2 * len(self.horizons)), 0.5, np.float32)
        for inputs, resets, taken in replayed(self._feed, market, events):
            probabilities = self._in_python.run(inputs, resets)
            self._catch_up(inputs, resets, probabilities)
            shown = np.concatenate([last, probabilities])[np.cumsum(taken)]
            last = shown[-1:]
            yield shown.reshape(len(shown), -1, 2)

    def save_state(self) -> bytes:
        """All that the stream remembers, for `restore_state` on a stream of the same run and units.

        Path("state").write_bytes(live.save_state())
        """
        reals, wholes = self._export_state()
        parts = [np.array(reals), np.array(wholes, np.int64), *(own.numpy() for own in self._in_python.parts())]
        body = safetensors.numpy.save({str(index): np.ascontiguousarray(own) for index, own in enumerate(parts)})
        return _HEADER.pack(_MAGIC, _STATE_VERSION, self._identity, hashlib.sha256(body).digest()) + body

    def restore_state(self, state: bytes) -> None:
        """Go on from a saved state. If it is refused, the stream stays as it was."""
        if not isinstance(state, bytes | bytearray) or len(state) < _HEADER.size or not state.startswith(_MAGIC):
            raise LeadlineError("This is not a stream's state. Give the bytes that save_state() returned.")
        (_, version, identity, digest), body = _HEADER.unpack_from(state), bytes(state[_HEADER.size :])
        if version != _STATE_VERSION:
            raise LeadlineError(f"The state has format version {version}, which is not known here. Upgrade Leadline.")
        if hashlib.sha256(body).digest() != digest:
            raise LeadlineError("The state is damaged or cut off. Use warm_up() instead.")
        if identity != self._identity:
            raise LeadlineError("The state is from another run, tick size or lot size. Use warm_up() instead.")
        parts = safetensors.numpy.load(body)
        self._import_state(parts["0"].tolist(), parts["1"].tolist())
        self._in_python.restore([torch.tensor(parts[str(index)]) for index in range(2, len(parts))])


class _PyTorchNetworks:
    """The networks that have no native stages."""

    def __init__(self, model: ForecastModel) -> None:
        pairs = zip(model.networks, model.strengths, strict=True)
        self.networks = [(network, weight) for network, weight in pairs if weight.any() and not is_native(network)]
        self._zero = torch.zeros_like(model.factors)
        self._states = [network.initial_state(1) for network, _ in self.networks]

    def parts(self) -> list[torch.Tensor]:
        return [part for state in self._states for part in state]

    def restore(self, parts: list[torch.Tensor]) -> None:
        remaining = iter(parts)
        self._states = [tuple(next(remaining) for _ in state) for state in self._states]

    def step(self, inputs: Floats, reset: bool) -> Floats:
        return self.run(inputs[None], np.array([reset])).ravel()

    def run(self, inputs: Floats, resets: Mask) -> Floats:
        """Their term for each of these events, flat."""
        total, batch = (
            self._zero.repeat(len(inputs), 1, 1),
            (torch.from_numpy(inputs[None]), torch.from_numpy(resets[None])),
        )
        with default_precision(), torch.no_grad():
            for index, (network, weight) in enumerate(self.networks if len(inputs) else ()):
                term, self._states[index] = network(*batch, self._states[index])
                total = total + weight * term[0]
        return total.flatten(1).numpy()
