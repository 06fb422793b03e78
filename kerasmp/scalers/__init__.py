"""Loss scalers: their rules, and the variables behind them."""
