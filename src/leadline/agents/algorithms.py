"""The learners by name."""

from typing import Any

from leadline.agents.config import AgentConfig
from leadline.agents.dqn import Dqn
from leadline.agents.learner import Learner
from leadline.agents.offline.iql import Iql
from leadline.agents.offline.transformer import Transformer
from leadline.agents.ppo import Ppo
from leadline.agents.vector import VectorEnv

ALGORITHMS: dict[str, type[Learner[Any]]] = {"dqn": Dqn, "ppo": Ppo, "iql": Iql, "transformer": Transformer}


def make_learner(env: VectorEnv, config: AgentConfig, divergence: float = 0.0) -> Learner[Any]:
    return ALGORITHMS[config.agent.algo](env, config, divergence)
