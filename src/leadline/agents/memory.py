"""Whether a setting fits in memory, worked out before anything is allocated."""

import torch

from leadline.agents.arena import Arena
from leadline.agents.environment import Course, lane_bytes
from leadline.agents.replay import row_width
from leadline.runtime.console import format_bytes
from leadline.runtime.device import usable_bytes
from leadline.runtime.errors import LeadlineError

_STREAMS = 17  # of the dueling heads: 13 choices and 4 values
_WORK_SPACE = 300 << 20  # mostly cuBLAS's, for each stream. The benchmark saw up to 183 MB on an H100.


def needed_bytes(arena: Arena, device: torch.device) -> dict[str, int]:
    """By the settings that decide each part. State counts twice, since capturing a graph copies it."""
    config, inputs = arena.config, len(arena.observer.names)
    lanes, width, row = config.lanes(device.type), config.agent.width, 4 * row_width(inputs, 4)
    needs = {
        "the data": (arena.split.test.start - arena.split.train.start) * Course.event_bytes(arena.market, inputs),
        "agent.lanes": 2 * lanes * lane_bytes(inputs),
        "PyTorch's work space": _WORK_SPACE,
        "agent.width": 4 * 16 * width * (inputs + 9 * width),
    }
    if config.agent.algo == "ppo":
        own = config.ppo
        learned = width * (40 if own.policy == "lstm" else 8) // own.minibatches
        return needs | {"agent.lanes and ppo.rollout": 4 * lanes * own.rollout * (3 * inputs + 100 + learned)}
    outputs, batch = _STREAMS * (config.dqn.atoms if config.dqn.head == "c51" else 1), config.batch(device.type)
    return needs | {
        "dqn.capacity": 2 * max(config.dqn.capacity, lanes) * (row + 4),
        "agent.lanes and dqn.n_step": lanes * (4 * config.dqn.n_step * row + 4 * 6 * (outputs + width)),
        "dqn.batch and dqn.atoms": 4 * batch * (3 * (outputs // _STREAMS) ** 2 + 12 * (outputs + width))
        + 4 * 32 * width * outputs,
    }


def require_memory(arena: Arena, device: torch.device) -> None:
    needs, room = needed_bytes(arena, device), usable_bytes(device)
    if (total := sum(needs.values())) > room:
        largest = max(needs, key=lambda name: needs[name])
        raise LeadlineError(
            f"Training would need about {format_bytes(total)}, and {format_bytes(max(room, 0))} can be used on the "
            f"{device.type}. The largest part is {format_bytes(needs[largest])} for {largest}: make that smaller."
        )
