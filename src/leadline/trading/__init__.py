"""Backtests, sweeps and paper accounts, and the strategies that they run."""
