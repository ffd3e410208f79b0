"""Train Stable-Baselines3's PPO in Leadline's environment, and play the test part once.

pip install stable-baselines3
python examples/stable_baselines.py FILE [DECISIONS]
"""

import sys

from stable_baselines3 import PPO

import leadline

market = leadline.read(sys.argv[1])
settings = {"costs.multiplier": 50, "costs.maker_fee": 1.25, "costs.taker_fee": 1.25}
model = PPO("MlpPolicy", leadline.gym_env(market, settings=settings), gamma=0.8, seed=0, device="cpu")
model.learn(int(sys.argv[2]) if sys.argv[2:] else 50_000)

test = leadline.gym_env(market, "test", settings=settings)
observation, info = test.reset()
while "net_pnl" not in info:
    action, _ = model.predict(observation, deterministic=True)
    observation, reward, terminated, truncated, info = test.step(action)
print(f"Net P&L on the test part{' of synthetic data' if market.synthetic else ''}: {info['net_pnl']:,.2f}")
