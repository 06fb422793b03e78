"""The training step. `algorithm.py` has it on one screen."""
