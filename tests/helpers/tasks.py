"""Small tasks for the learners, each made so that one ability decides it."""

import torch

from leadline.agents.algorithms.registry import make_learner
from leadline.agents.config import AgentConfig
from leadline.agents.env.factory import make_env_factory
from leadline.agents.env.vector import Transition
from leadline.data.synthetic import synthetic_market
from leadline.runs.settings import build_config
from leadline.runtime.device import seeded

EVERYTHING = "iqn,ensemble,cql,curiosity,her,moe,regime-gate,aux,vsn,grn,attention,ssm,adaptive"
SMALL = {"agent.lanes": 8, "agent.width": 16, "agent.steps": 40, "dqn.batch": 16, "dqn.capacity": 100, "ppo.rollout": 4}
SMALL |= {"offline.decisions": 100, "offline.batch": 16}
QUICK = {"agent.width": 32, "agent.learning_rate": 3e-3, "dqn.batch": 64, "dqn.capacity": 8000, "dqn.warm_start": 0}
QUICK |= {"dqn.n_step": 1, "offline.decisions": 8000, "offline.batch": 128}


def prepared(env, config):
    learner = make_learner(env, config)
    learner.prepare()
    return learner


def on_a_book(settings, device="cpu"):
    config = build_config(AgentConfig, SMALL, settings)
    return prepared(
        make_env_factory(synthetic_market(3000), config, None).training_env(8, torch.device(device)), config
    )


class Task:
    """`begin` gives each lane's first observation, and `answer` the rewards, the next observations and who is done."""

    length, ends_for_good, scale, lanes = 1, True, 1.0, 16

    def __init__(self, lanes=None):
        self.lanes, self.gauges = lanes or self.lanes, []
        self.age, self.move, self.observation = torch.zeros(self.lanes), torch.zeros(self.lanes), self.begin()

    @property
    def names(self):
        return tuple(f"x{index}" for index in range(self.observation.shape[1]))

    def step(self, actions):
        reward, last, failed = self.answer(actions)
        self.age += 1
        ended = (self.age >= self.length) | failed
        self.age *= ~ended
        self.observation.copy_(torch.where(ended[:, None], self.begin(), last))
        terminal = (ended & self.ends_for_good).float()
        return Transition(self.scale * reward.float(), terminal, ended.float() - terminal, last, self.move)

    def scripted_actions(self):
        return None

    def measure(self, telemetry):
        pass

    def health(self):
        return {}

    def state(self):
        return {"observation": self.observation}


class Bandit(Task):
    """Episodes of one step, for which `pay` gives the rewards."""

    def begin(self):
        return torch.ones(self.lanes, 1)

    def answer(self, actions):
        return self.pay(self.observation, *actions.T), self.observation.clone(), False


def trained(task, components, steps, settings=None, seed=0, each_round=None):
    with seeded(seed, torch.device("cpu")):
        config = build_config(
            AgentConfig, QUICK, {"agent.components": components, "agent.steps": steps}, settings or {}
        )
        learner = prepared(task(), config)
        for _ in range(learner.last_round):
            learner()
            if each_round:
                each_round(learner)
    assert learner.optimizer.skipped == 0
    return learner


@torch.no_grad()
def mean_return(learner, lanes=1000):
    """Of an episode with no exploration, in the task's own units."""
    with seeded(99, torch.device("cpu")):
        task, state, alive, total = type(learner.task)(lanes), learner.policy.initial_state(lanes), torch.ones(lanes), 0
        while alive.any():
            actions, state = learner.policy.best(task.observation, state)
            step = task.step(actions)
            total, alive = total + (alive * step.reward).mean().item(), alive * (1 - step.terminal - step.truncated)
    return total / task.scale


@torch.no_grad()
def choice(learner, *observation):
    return learner.policy.best(torch.tensor([observation or [1.0]]), learner.policy.initial_state(1))[0][0].tolist()
