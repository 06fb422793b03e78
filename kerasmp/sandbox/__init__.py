"""Runs a model to read it, and changes nothing. `convert` and `diagnose` are built on this."""
