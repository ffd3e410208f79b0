"""The trading environment that agents learn in, on the backtest's simulator."""
