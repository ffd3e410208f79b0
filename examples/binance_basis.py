"""Does Binance's perpetual lead its spot market? Run: python binance_basis.py SPOT PERPETUAL"""

import sys

import leadline


def basis_gap(market):
    """How far the perpetual's premium stands from its own recent mean."""
    basis = market.features().to_pandas()["perp.basis"]
    return (basis - basis.ewm(halflife=500).mean()).rename("basis_gap")


def main(spot_files, perpetual_files, out="runs"):
    spot, perpetual = leadline.read(spot_files), leadline.read(perpetual_files)
    market = spot.with_market(perpetual, name="perp", delay="2ms")
    leadline.check_causal(basis_gap, market)
    market = market.with_features(basis_gap(market), signed=["basis_gap"])

    options = {"model": "lightgbm", "horizons": ["1s"]}
    alone = leadline.train(spot, **options).metrics
    both = leadline.train(market, f"{out}/btc", **options).metrics
    print(f"Rank IC of spot alone: {alone['ic']['1s']:.3f}. With the perpetual: {both['ic']['1s']:.3f}")
    print("It rests most on", list(both["importance"])[:3])

    trading = {"train.horizons": ["1s"], "strategy.size": 0.01, "backtest.sample": "1s"}
    costs = {"latency": "5ms", "taker_rate": 0.001, "multiplier": 1}
    result = leadline.validate(market, f"{out}/btc-walk", model="lightgbm", folds=3, settings=trading, **costs)
    print(result["summary"])
    return alone, both, result


if __name__ == "__main__":
    main(*sys.argv[1:])
