"""Applies the inner optimizer's rule to each variable. Start at `route.py`."""
