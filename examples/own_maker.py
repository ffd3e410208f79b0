"""A maker of your own, from the function to a sweep, a verdict and a paper account. Run: python own_maker.py FILE"""

import sys
from pathlib import Path

import leadline
from leadline import BUY, SELL

COSTS = {"maker_fee": -0.002, "taker_fee": 0.003, "multiplier": 1}  # a US stock, with a rebate
SWEEP = {"signal_skew": "0:2:9", "inventory_skew": "0:1:6"}


@leadline.strategy(params={"signal_skew": 1.0, "inventory_skew": 0.2}, features=["imbalance_1"])
def maker(ctx, params, state):
    fair = ctx.mid + ctx.tick_size * (params.signal_skew * ctx.features[0] - params.inventory_skew * ctx.position)
    ctx.limit(0, BUY, min(fair, ctx.bid_px[0]), 1.0, post_only=True)
    ctx.limit(1, SELL, max(fair, ctx.ask_px[0]), 1.0, post_only=True)


def main(file, out="runs"):
    market = leadline.read(file)
    swept = leadline.backtest(market, out=f"{out}/sweep", strategy=maker, sweep=SWEEP, **COSTS)
    print(swept.metrics["summary"], "Markouts:", swept.metrics["markouts"]["maker"])

    walked = leadline.validate(market, f"{out}/walk", strategy=maker, sweep=SWEEP, **COSTS)
    print(walked["summary"])

    chosen = maker.with_params(**swept.metrics["strategy_params"])
    account = leadline.paper(None, chosen, tick_size=market.tick_size, lot_size=market.lot_size, **COSTS)
    start = len(market) - swept.metrics["events"]
    account.warm_up(market[:start])
    fills = account.replay(market[start:]).fills  # live, call account.step for each update
    Path(out, "paper.state").write_bytes(account.save_state())
    return swept, walked, fills


if __name__ == "__main__":
    main(*sys.argv[1:])
