"""Small tasks for the learners, each made so that one ability decides it."""

import torch

from leadline.agents.algorithms import make_learner
from leadline.agents.config import AgentConfig
from leadline.agents.env.factory import make_env_factory
from leadline.agents.env.vector import Transition
from leadline.data.synthetic import synthetic_market
from leadline.runs.settings import build_config
from leadline.runtime.device import seeded

EVERYTHING = "iqn,ensemble,cql,iql,curiosity,her,moe,regime-gate,aux,vsn,grn,attention,ssm,adaptive"
SMALL = {"agent.lanes": 8, "agent.width": 16, "agent.steps": 40, "dqn.batch": 16, "dqn.capacity": 100, "ppo.rollout": 4}
SMALL |= {"offline.decisions": 100, "offline.batch": 16}
QUICK = {"agent.width": 32, "agent.learning_rate": 3e-3, "dqn.batch": 64, "dqn.capacity": 8000, "dqn.warm_start": 0}
QUICK |= {"dqn.priority": 0.5, "offline.decisions": 8000, "offline.batch": 128}


def prepared_learner(env, config):
    learner = make_learner(env, config)
    learner.prepare()
    return learner


def learner_on_book(settings, device="cpu"):
    config = build_config(AgentConfig, SMALL, settings)
    env = make_env_factory(synthetic_market(3000), config, None).training_env(8, torch.device(device))
    return prepared_learner(env, config)


class Task:
    """A `VectorEnv` from `initial_obs` and `dynamics`, which returns rewards, next observations and failures."""

    length = 1  # of an episode
    terminates = True  # or else an episode is truncated
    scale = 1.0  # of the rewards
    num_envs = 16

    def __init__(self, num_envs=None):
        self.num_envs = num_envs or self.num_envs
        self.gauges = []
        self.age, self.move = torch.zeros(self.num_envs), torch.zeros(self.num_envs)
        self.observation = self.initial_obs()

    @property
    def names(self):
        return tuple(f"x{index}" for index in range(self.observation.shape[1]))

    def step(self, actions):
        reward, next_obs, failed = self.dynamics(actions)
        self.age += 1
        done = (self.age >= self.length) | failed
        self.age *= ~done
        self.observation.copy_(torch.where(done[:, None], self.initial_obs(), next_obs))
        terminal = (done & self.terminates).float()
        return Transition(self.scale * reward.float(), terminal, done.float() - terminal, next_obs, self.move)

    def scripted_actions(self):
        return None

    def record_gauges(self, telemetry):
        pass

    def health(self):
        return {}

    def state(self):
        return {"observation": self.observation}


class Bandit(Task):
    """Episodes of one step, for which `rewards` gives the rewards."""

    def initial_obs(self):
        return torch.ones(self.num_envs, 1)

    def dynamics(self, actions):
        return self.rewards(self.observation, *actions.T), self.observation.clone(), False


def trained(task, components, steps, settings=None, seed=0):
    with seeded(seed, torch.device("cpu")):
        config = build_config(
            AgentConfig, QUICK, {"agent.components": components, "agent.steps": steps}, settings or {}
        )
        learner = prepared_learner(task(), config)
        for _ in range(learner.num_rounds):
            learner()
    assert learner.optimizer.skipped == 0
    return learner


@torch.no_grad()
def mean_return(learner, num_envs=1000):
    """Returns the greedy policy's mean return over an episode, before the task's `scale`."""
    with seeded(99, torch.device("cpu")):
        task, state = type(learner.unwrapped_env)(num_envs), learner.policy.initial_state(num_envs)
        alive, total = torch.ones(num_envs), 0
        while alive.any():
            actions, state = learner.policy.greedy_actions(task.observation, state)
            transition = task.step(actions)
            total += (alive * transition.reward).mean().item()
            alive *= 1 - transition.terminated - transition.truncated
    return total / task.scale


@torch.no_grad()
def greedy_action(learner, *observation):
    actions, _ = learner.policy.greedy_actions(torch.tensor([observation or [1.0]]), learner.policy.initial_state(1))
    return actions[0].tolist()
