"""Holds the optimizers that users hand to `compile`, and their saved form."""
