"""Runs a model to read it: `diagnose` and `summary`."""
