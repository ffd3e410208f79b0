"""The simulator: accounts that trade a replayed market, their settings, and their metrics."""
