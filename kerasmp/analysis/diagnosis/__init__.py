"""Finds what breaks a model in 16 bits, and searches for a cure. Start at `pipeline.py`."""
