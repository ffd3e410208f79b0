"""`predict` in float32, from features in the host's memory to an Arrow table, on synthetic events in equal segments."""

import argparse
import time
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
from live import build
from table import record
from train_step import print_profile, seconds_per_step

from leadline.data.synthetic import synthetic_market
from leadline.features.sets import compute_features
from leadline.forecast import chunking
from leadline.runtime.device import choose_device

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--events", type=int, default=1 << 23)
parser.add_argument("--device", default="cuda")
parser.add_argument("--profile", action="store_true")
args = parser.parse_args()

market = synthetic_market(args.events)
model, forecaster, _ = build("ssm-cfc", market.window(0, min(args.events, 1_000_000)))
model.to(choose_device(args.device))
features = compute_features(market)
for segments in 64, 256, 1:
    segmented = replace(
        market, values=market.values.astype(np.int32), segment_starts=np.arange(segments) * (len(market) // segments)
    ).with_cached(features)
    predict = partial(forecaster.predict, segmented)
    rate = len(segmented) / seconds_per_step(predict, lambda: None, 0) / 1e6
    print(f"{segments:3} segments {rate:7.2f} M events/s", flush=True)
    if segments == 64:
        record("predict", rate)
        if args.profile:
            print_profile(predict)

record("one segment", rate)
start = predict().slice(0, length := len(market) // 8)
with mock.patch.object(chunking, "_MIN_CUT_EVENTS", length):
    forecaster.predict(segmented.window(0, length))
    begun = time.perf_counter()
    in_turn = forecaster.predict(segmented.window(0, length))
print(f"  one segment, its events in turn {length / (time.perf_counter() - begun) / 1e6:7.2f} M events/s")
differences = [np.abs(np.subtract(start[name], in_turn[name])).max() for name in start.column_names[2:-1]]
print(f"  largest difference {max(differences):.1e}")
