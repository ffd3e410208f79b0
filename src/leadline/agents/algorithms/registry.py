"""The learners by name."""

from typing import Any

from leadline.agents.algorithms.decision_transformer import Transformer
from leadline.agents.algorithms.dqn import Dqn
from leadline.agents.algorithms.iql import Iql
from leadline.agents.algorithms.learner import Learner
from leadline.agents.algorithms.ppo import Ppo
from leadline.agents.config import AgentConfig
from leadline.agents.env.vector import VectorEnv

ALGORITHMS: dict[str, type[Learner[Any]]] = {"dqn": Dqn, "ppo": Ppo, "iql": Iql, "transformer": Transformer}


def make_learner(env: VectorEnv, config: AgentConfig, divergence: float = 0.0) -> Learner[Any]:
    return ALGORITHMS[config.agent.algo](env, config, divergence)
