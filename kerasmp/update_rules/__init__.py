"""Optimizers with less state than Adam."""
