"""Runs a model in order to learn about it, and leaves the model unchanged.

The planner, `diagnose`, `summary` and the guard are all built on this. Start at `sandbox.py`.
"""
