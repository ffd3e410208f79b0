"""A component of your own: it makes the agent feel losses half again as much as gains.

python examples/own_component.py FILE [UPDATES]
"""

import sys

import torch

import leadline


class LossAversion(leadline.ReplayTransform):
    def transform(self, batch):
        return batch._replace(returns=torch.where(batch.returns < 0, 1.5 * batch.returns, batch.returns))


leadline.register_component("loss-aversion", LossAversion)
agent = leadline.train_agent(
    leadline.read(sys.argv[1]),
    components=["loss-aversion", "grn"],
    steps=int(sys.argv[2]) if sys.argv[2:] else None,
    settings={"costs.multiplier": 50, "costs.maker_fee": 1.25, "costs.taker_fee": 1.25},
)
print(agent.metrics["summary"])
