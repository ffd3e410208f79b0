"""The learning algorithms, by their names in `agent.algo`."""

from typing import Any

from leadline.agents.algorithms.dqn import DQN
from leadline.agents.algorithms.learner import Learner
from leadline.agents.algorithms.offline import IQL, DecisionTransformer
from leadline.agents.algorithms.ppo import PPO
from leadline.agents.config import AgentConfig
from leadline.agents.env.vector import VectorEnv

ALGORITHMS: dict[str, type[Learner[Any]]] = {"dqn": DQN, "ppo": PPO, "iql": IQL, "transformer": DecisionTransformer}


def make_learner(env: VectorEnv, config: AgentConfig) -> Learner[Any]:
    return ALGORITHMS[config.agent.algo](env, config)
