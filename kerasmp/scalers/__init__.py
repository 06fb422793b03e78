"""Loss scalers: their rules, their variables and the record of their steps."""
