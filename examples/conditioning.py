"""Condition a made-up odour: pair it with dopamine over several trials, and plot the responses to it and to another.

python examples/conditioning.py conditioning.html
"""

import sys

import numpy as np
import plotly.graph_objects as go

from leadline.plasticity import prepare_events, run

CELLS, TICKS, TRIALS = 2000, 20_000, 10
ODOUR_ENDS_AT, DOPAMINE_AT = 10_000, 12_000


def spikes_of(odour, random):
    """Returns about five spikes for each of the odour's cells, as unique pairs sorted by tick and then by cell."""
    cells = np.repeat(odour, random.poisson(5, len(odour)))
    pairs = np.unique(np.column_stack([random.integers(0, ODOUR_ENDS_AT, len(cells)), cells]), axis=0)
    return pairs.T.astype(np.int32)


def main(path):
    random = np.random.default_rng(0)
    kc = np.arange(CELLS, dtype=np.int32)  # each has one synapse, onto the output neuron of a1
    base, delta = random.uniform(0.5, 1.5, CELLS).astype(np.float32), np.zeros(CELLS, np.float32)
    odours = {name: random.choice(kc, CELLS // 10, replace=False) for name in ("paired", "unpaired")}

    responses = {name: [1.0] for name in odours}
    for _ in range(TRIALS):
        for name, odour in odours.items():
            commands = [DOPAMINE_AT] if name == "paired" else []
            prepared = prepare_events(*spikes_of(odour, random), kc, TICKS, commands, n_neurons=CELLS)
            delta = run(prepared, kc, ["a1"] * CELLS, "a1", delta, base, eta_mv=0.2).delta_after
        for name, odour in odours.items():
            responses[name].append(float((base + delta)[odour].sum() / base[odour].sum()))

    figure = go.Figure([go.Scatter(y=curve, name=name, mode="lines+markers") for name, curve in responses.items()])
    figure.update_layout(title="Conditioning, on made-up spikes", template="plotly_white", xaxis_title="trials")
    figure.update_yaxes(title="response, as a share of the first", range=[0, 1.05])
    figure.write_html(path)
    print(f"After {TRIALS} trials:", ", ".join(f"{name} {curve[-1]:.2f}" for name, curve in responses.items()))
    return responses


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "conditioning.html")
