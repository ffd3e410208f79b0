"""Stored runs stream and trade on paper in a process that never imports PyTorch, just as they do with it."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parents[2] / "fixtures"
RUNS = [FIXTURES / f"format-{version}" / name for version in (1, 3, 5) for name in ("forecaster", "gru", "blend")]
RUNS += [FIXTURES / "format-5" / "lightgbm"]
PROGRAM = """
import pickle, sys, warnings
from pathlib import Path
import leadline

def results(runs):
    found = []
    for run in runs:
        model = leadline.load(run)
        files = {"book": "synthetic.dbn.zst", "bars": "synthetic-bars.csv.gz"}
        market = leadline.read(Path(run).with_name(files[model.feature_set.kind]))[:400]
        for name in model.extra_features:
            market = market.with_features({name: market.ts % 7})
        live, account = model.stream(), leadline.paper(run, "maker", maker_fee=0.1, taker_fee=0.2)
        live.warm_up(market)
        orders, _ = account.replay(market)
        found.append((repr(model), live.save_state(), live.expected_move.tolist(), len(orders), account.net_pnl))
    return found, model, market

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    found, model, market = results(sys.argv[1:])
    from leadline.cli import app
    app(["paper", "/dev/null", "--run", sys.argv[1], "--taker-fee", "1"], standalone_mode=False)
    assert "torch" not in sys.modules
    sys.stdout.buffer.write(pickle.dumps((found, model)))
"""


@pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")
def test_streams_and_paper_accounts_need_no_torch_and_the_model_loads_it_later():
    done = subprocess.run([sys.executable, "-c", PROGRAM, *RUNS], capture_output=True)
    assert not done.returncode, done.stderr.decode()
    found, deferred = pickle.loads(done.stdout)
    exec(PROGRAM, names := {"__name__": "program"})
    expected, model, market = names["results"](RUNS)
    assert found == expected and any(orders for *_, orders, _ in found)
    assert deferred.predict(market).equals(model.predict(market))
