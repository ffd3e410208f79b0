"""Training an agent on one fold of a walk forward, afresh or from the fold before."""

import safetensors.torch
import torch

from leadline.agents.agent import Agent
from leadline.agents.algorithms.registry import make_learner
from leadline.agents.config import AgentConfig
from leadline.agents.env.factory import make_env_factory
from leadline.agents.memory import require_memory
from leadline.agents.trainer import Trainer
from leadline.data.market import Market
from leadline.runtime.device import default_precision, matmul_precision, seeded

_SCALING = "observer."


@default_precision()
def train_fold(market: Market, config: AgentConfig, device: torch.device, earlier: bytes) -> tuple[Agent, bytes]:
    """The second result is what the next fold may take as `earlier`. Its weights keep the scaling that they know."""
    before = safetensors.torch.load(earlier) if earlier else {}
    scaling = {name.removeprefix(_SCALING): own for name, own in before.items() if name.startswith(_SCALING)}
    factory, lanes = make_env_factory(market, config, None, scaling), config.lanes(device.type)
    require_memory(factory, device)
    with seeded(config.agent.seed, device), matmul_precision(tf32=True):
        env = factory.logged_env(lanes, device) if config.offline.logs else factory.training_env(lanes, device)
        learner = make_learner(env, config, factory.divergence)
        if before:
            learner.start_fold({name: own.to(device) for name, own in before.items()})
        Trainer(factory, learner, None).run()
    lasting = learner.lasting() | {_SCALING + name: own for name, own in factory.observer.state_dict().items()}
    stored = safetensors.torch.save({name: own.detach().to("cpu", copy=True) for name, own in lasting.items()})
    return Agent(learner.policy, factory.observer, config, factory.trained_on, {}), stored
