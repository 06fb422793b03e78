"""Computes what Keras's own layers do, in less time or memory. Start at `serving.py`."""
