"""What the stored fixtures give, through the public interface."""

import numpy as np

import leadline

BOOK, BARS = "synthetic.dbn.zst", "synthetic-bars.csv.gz"
WITH_OWN_FEATURE = "lightgbm", "estimator"  # from format 3 on


def with_own_feature(book):
    return book.with_features({"drift": book.mid - book.mid[0]})


def paper_account(folder):
    return leadline.paper(folder / "forecaster", "maker", maker_fee=0.01, taker_fee=0.01, multiplier=1)


def trade(account, market, events):
    """How many orders each event sent."""
    units, sent = [[market.tick_size], [market.lot_size]] * 2, []
    for event in events:
        trades = market.tape.where(market.tape.event == event)
        prints = list(zip(trades.price_nanos / 1e9, trades.size, np.where(trades.side > 0, "buy", "sell"), strict=True))
        sent.append(len(account.step(market.ts[event], *market.values[event] * units, trades=prints)[0]))
    return sent


def outputs(folder):
    book, found = leadline.read(folder / BOOK), {}
    for name in (
        "forecaster",
        "gru",
        "blend",
        *(name for name in (*WITH_OWN_FEATURE, "pooled") if (folder / name).exists()),
    ):
        table = leadline.load(folder / name, device="cpu").predict(with_own_feature(book))
        found[name] = [value.as_py() for column in table.columns[2:6] for value in column[::500]]
        found[f"{name}'s expected move"] = table["expected_move_5"][::500].to_pylist()
    for name in filter(lambda name: (folder / name).exists(), ("agent", "adaptive", "quoting")):
        agent = leadline.load(folder / name, device="cpu")
        observations = 5 * np.sin(np.arange(20 * len(agent.observation_names), dtype=np.float32) ** 1.5).reshape(20, -1)
        found[name] = [int(choice) for obs in observations for choice in agent.act(obs)]
    (account := paper_account(folder)).restore_state((folder / "paper.state").read_bytes())
    found["paper"] = [sum(trade(account, book, range(200, 1000))), account.position, account.net_pnl]
    return found
