"""Holds the loss scalers' rules, and the variables behind them."""
