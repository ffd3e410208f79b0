"""Score your own LightGBM, and walk it forward. Run: python own_lightgbm.py FILE"""

import sys
from itertools import pairwise

import numpy as np
from lightgbm import LGBMRegressor

import leadline

HORIZON = 20


def main(file, out="runs"):
    market = leadline.read(file)
    x = market.features().to_pandas().drop(columns="ts")
    y = market.labels([HORIZON]).to_pandas()[f"move_{HORIZON}"]

    # Each of the last three sixths is forecast from what came before it. The last labels reach into it, so they go.
    forecasts, edges = [], np.linspace(len(x) / 2, len(x), 4).astype(int)
    for start, stop in pairwise(edges):
        known = y[: start - HORIZON].dropna()
        model = LGBMRegressor(n_estimators=60, num_leaves=15, min_child_samples=200, max_bin=63, verbose=-1)
        model.fit(x.loc[known.index], known)
        forecasts.append(model.predict(x[start:stop]))
    table = {"ts": market.ts[edges[0] :], f"expected_move_{HORIZON}": np.concatenate(forecasts)}

    scores = leadline.evaluate(market, table)
    print(scores["summary"], "Rank IC:", scores["ic"], "Logistic:", scores["baselines"]["logistic"]["ic"])

    result = leadline.validate(market, f"{out}/walk", forecasts=table, taker_rate=0.0007, multiplier=1)
    print(result["summary"])
    return scores, result


if __name__ == "__main__":
    main(*sys.argv[1:])
