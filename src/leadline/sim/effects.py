"""Which settings a strategy and a kind of market never read."""

from leadline.sim.config import RiskConfig, StrategyConfig

_SCRIPTED = "size", "lookback", "band"
_READ_BY = {
    "taker": ("size", "horizon", "threshold", "exit_threshold"),
    "maker": ("size", "horizon", "pull", "skew", "inventory_skew"),
    "ensemble": ("size", "threshold", "exit_threshold"),
    "random": ("size", "lookback", "seed"),
    **dict.fromkeys(("momentum", "mean-reversion", "vwap"), _SCRIPTED),
}
_UNUSED_ON = {
    "book": ("costs.spread", "costs.slippage"),
    "bars": ("costs.latency", "costs.response_latency", "costs.queue", "costs.queue_weight", "risk.atr_interval"),
}


def unused_settings(strategy: str, kind: str, *, forecasts: bool) -> set[str]:
    read = {"name", *_READ_BY.get(strategy, ())} - (set() if forecasts else {"horizon", "pull", "skew"})
    unused = {f"strategy.{key}" for key in StrategyConfig.model_fields if key not in read} | set(_UNUSED_ON[kind])
    if strategy == "orders":
        unused |= {"costs.response_latency", *(f"risk.{key}" for key in RiskConfig.model_fields if key != "equity")}
    return unused
