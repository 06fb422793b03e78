"""How the inner optimizer's rule is applied to each variable. Start at `route.py`."""
