"""The price forecaster: its model, its training, its scores and its saved runs."""
