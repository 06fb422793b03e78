"""Implements the optimizer's step, in code that knows no backend. Start at `algorithm.py`."""
