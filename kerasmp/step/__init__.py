"""The step, with no backend in it. Start at `algorithm.py`."""
