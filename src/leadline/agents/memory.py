"""Whether a setting fits in memory, worked out before anything is allocated."""

import torch

from leadline.agents.env.factory import EnvFactory
from leadline.agents.env.trading_env import EpisodeData, lane_bytes
from leadline.agents.replay import row_width
from leadline.runtime.console import format_bytes
from leadline.runtime.device import usable_bytes
from leadline.runtime.errors import TrainingError

_STREAMS = 17  # of the dueling heads: 13 choices and 4 values
_WORK_SPACE = 400 << 20  # mostly cuBLAS's, for each stream. With this, the plan covers each case of the benchmark.


def needed_bytes(factory: EnvFactory, device: torch.device) -> dict[str, int]:
    """By the settings that decide each part. State counts twice, since capturing a graph copies it."""
    config, observed = factory.config, len(factory.observer.names)
    history, on, sizes = config.agent.history or 1, set(config.agent.components), config.components
    inputs, lanes, width = observed * history, config.lanes(device.type), config.agent.width
    # Floats that a sample holds on its way through the trunk, and the trunk's parameters.
    trunk = width * (
        history * (2 + 4 * len(on & {"ssm", "attention"})) + 2 * sizes.experts * ("moe" in on) + 2 * len(on)
    )
    weights = width * (inputs + width * (9 + 2 * len(on) + sizes.experts * ("moe" in on)))
    needs = {
        "the data": (factory.split.test.start - factory.split.train.start)
        * EpisodeData.event_bytes(factory.market, observed),
        "agent.lanes": 2 * lanes * lane_bytes(inputs),
        "PyTorch's work space": _WORK_SPACE,
        "agent.width and components.experts" if "moe" in on else "agent.width": 4
        * (32 if "adaptive" in on else 16)
        * weights,
    }
    row, batch = 4 * row_width(inputs, 4), config.batch(device.type)
    if config.agent.algo == "ppo":
        own = config.ppo
        learned = (width * (36 if own.policy == "lstm" else 4) + 2 * trunk) // own.minibatches
        return needs | {"agent.lanes and ppo.rollout": 4 * lanes * own.rollout * (3 * inputs + 100 + learned)}
    if config.is_offline:
        return needs | {
            "offline.decisions and agent.history": 2 * max(config.capacity, lanes) * (row + 4),
            "agent.lanes and offline.horizon": 4 * lanes * config.offline.horizon * row,
            "offline.batch and agent.history": 4 * batch * (4 * trunk + history * (40 * width + 50 * history)),
        }
    atoms = config.dqn.atoms if config.dqn.head == "c51" else 1
    outputs = _STREAMS * (atoms + sizes.heads * ("ensemble" in on)) + 8 * width * ("iqn" in on)
    projected = 3 * atoms**2 * (4 if "adaptive" in on else 1)
    return needs | {
        "dqn.capacity" + " and agent.history" * (history > 1): 2 * max(config.capacity, lanes) * (row + 4),
        "agent.lanes and dqn.n_step": lanes * (4 * config.dqn.n_step * row + 4 * (6 * outputs + 3 * trunk)),
        "dqn.batch and dqn.atoms": 4 * batch * (projected + 12 * outputs + 6 * trunk) + 4 * 32 * width * outputs,
    }


def require_memory(factory: EnvFactory, device: torch.device) -> None:
    needs, room = needed_bytes(factory, device), usable_bytes(device)
    if (total := sum(needs.values())) > room:
        largest = max(needs, key=lambda name: needs[name])
        raise TrainingError(
            f"Training would need about {format_bytes(total)}, and {format_bytes(max(room, 0))} can be used on the "
            f"{device.type}. The largest part is {format_bytes(needs[largest])} for {largest}: make that smaller."
        )
