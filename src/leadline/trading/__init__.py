"""Forecasters joined to the simulator: backtests and paper trading."""
