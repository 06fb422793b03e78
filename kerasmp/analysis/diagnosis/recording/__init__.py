"""Records one run of a model, op by op. Start at `runs.py`."""
