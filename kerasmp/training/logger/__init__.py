"""`LossScaleLogger`: keeps every step, for plots, TensorBoard and CSV."""
