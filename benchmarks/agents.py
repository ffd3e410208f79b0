"""The agents' speed on a synthetic book, with ten events to a decision, beside Stable-Baselines3 if it is installed.

    python benchmarks/agents.py [--device cuda] [--profile]

Stable-Baselines3 gets the same environment through Gymnasium, and the same two layers of 128. Its DQN has no branches,
so it chooses among all 108 actions, and it has plain values and uniform replay.
"""

import argparse
import importlib.util
import itertools
import time
from dataclasses import replace

import gymnasium
import numpy as np
import torch
from table import record
from train_step import print_profile, seconds_per_step

from leadline.agents.algorithms import make_learner
from leadline.agents.component_registry import resolve_config
from leadline.agents.config import AgentConfig
from leadline.agents.env.factory import make_env_factory
from leadline.agents.preflight import needed_bytes
from leadline.data.synthetic import synthetic_market
from leadline.runs.settings import override
from leadline.runtime.device import choose_device, matmul_precision
from leadline.training.capture import capture

EVERYTHING = "iqn,ensemble,cql,iql,curiosity,her,moe,regime-gate,aux,vsn,grn,attention,ssm,adaptive"


def learner_of(factory, device, settings):
    config = resolve_config(override(AgentConfig(), {"agent.steps": 10**6, **settings}))
    factory = replace(factory, config=override(config, config.defaults_on(factory.market.kind)))
    env = factory.training_env(factory.config.agent.lanes, device)
    learner = make_learner(env, factory.config)
    learner.prepare()
    return learner, sum(needed_bytes(factory, device).values())


def leadline_rates(factory, device, profile):
    on_gpu = device.type == "cuda"
    wide, wait = (65_536, torch.cuda.synchronize) if on_gpu else (512, lambda: None)
    cases = {
        "acting, C51 policy": {"agent.lanes": wide, "dqn.capacity": wide},
        "DQN, 1 update a step": {"agent.lanes": 512, "dqn.batch": 512},
        "DQN, 8 updates a step": {"agent.lanes": 512, "dqn.batch": 512, "dqn.updates_per_step": 8},
        "DQN, all components": {"agent.lanes": 512, "dqn.batch": 512, "agent.components": EVERYTHING},
        "PPO, MLP": {"agent.algo": "ppo", "agent.lanes": min(wide, 2048)},
        "PPO, MLP, wide": {"agent.algo": "ppo", "agent.lanes": wide // 4},
        "PPO, LSTM, wide": {"agent.algo": "ppo", "ppo.policy": "lstm", "agent.lanes": wide // 4},
    }
    for name, settings in cases.items():
        if on_gpu:
            torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
        left_over = torch.cuda.memory_allocated() if on_gpu else 0  # the work space of earlier cases' streams
        learner, planned = learner_of(factory, device, settings)
        env, num_envs, acting = learner.env, settings["agent.lanes"], name.startswith("acting")

        @torch.no_grad()
        def act(env=env, policy=learner.policy):
            env.step(policy.greedy_actions(env.observation, ())[0])

        run = capture(act if acting else learner, learner.state().values())
        seconds = seconds_per_step(run, wait)
        assert learner.optimizer.skipped == 0
        steps, updates = (
            num_envs * (learner.config.ppo.rollout if "PPO" in name else 1),
            0 if acting else learner.updates_per_round,
        )
        peak = torch.cuda.max_memory_allocated() - left_over if on_gpu else 0
        memory = f"{peak / 1e6:7,.0f} MB of {planned / 1e6:,.0f} planned" if on_gpu else ""
        rates = f"{steps / seconds / 1e6:8.3f} M steps/s {updates / seconds:7,.0f} updates/s"
        print(f"{name:22} {num_envs:6,} envs {rates} {memory}", flush=True)
        if name == "DQN, 1 update a step":
            record("dqn", updates / seconds)
        if name == "PPO, MLP":
            record("ppo", steps / seconds / 1e6)
        if profile and on_gpu and name in ("DQN, 1 update a step", "PPO, MLP"):
            print_profile(run)
        del learner, env, run, act


class Flattened(gymnasium.ActionWrapper):
    def __init__(self, env):
        super().__init__(env)
        self._actions = np.array(list(itertools.product(*map(range, env.action_space.nvec))))
        self.action_space = gymnasium.spaces.Discrete(len(self._actions))

    def action(self, action):
        return self._actions[action]


def peer_rates(factory, device):
    from stable_baselines3 import DQN, PPO
    from stable_baselines3.common.vec_env import DummyVecEnv

    def timed(model, steps):
        model.learn(steps // 4)
        start, done = time.perf_counter(), model.num_timesteps
        model.learn(steps, reset_num_timesteps=False)
        return (model.num_timesteps - done) / (time.perf_counter() - start)

    shared = {"policy_kwargs": {"net_arch": [128, 128], "activation_fn": torch.nn.ReLU}, "device": device}
    rate = timed(DQN("MlpPolicy", Flattened(factory.gym_env("training")), batch_size=512, train_freq=1, **shared), 800)
    print(f"Stable-Baselines3 DQN       1 env   {rate:8,.0f} steps/s   {rate:7,.0f} updates/s")
    record("dqn", rate, "Stable-Baselines3")
    envs = DummyVecEnv([lambda: factory.gym_env("training")] * 64)
    rate = timed(PPO("MlpPolicy", envs, n_steps=32, batch_size=512, n_epochs=2, **shared), 16_384)
    print(f"Stable-Baselines3 PPO      64 envs  {rate:8,.0f} steps/s")
    record("ppo", rate / 1e6, "Stable-Baselines3")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--profile", action="store_true", help="list the longest GPU kernels of the two plain learners")
    args = parser.parse_args()

    device, market = choose_device(args.device), synthetic_market(1_000_000)
    market = replace(market, values=market.values.astype(np.int32))  # as the cache holds it
    print(
        f"{torch.cuda.get_device_name() if device.type == 'cuda' else 'CPU'}, torch {torch.__version__}, synthetic data"
    )
    with matmul_precision(tf32=True):
        leadline_rates(make_env_factory(market, AgentConfig(), None), device, args.profile)
        if importlib.util.find_spec("stable_baselines3"):  # each of its envs holds a copy of the market
            peer_rates(make_env_factory(synthetic_market(50_000), AgentConfig(), None), device)


if __name__ == "__main__":
    main()
