"""Holds everything that kerasmp does during `fit` and `train_on_batch`.

`hooks.py` connects a wrapped optimizer to its model, and `run.py` owns the train function. The
guard, the logger and the backup listen to that. `model_files/` saves what training has changed.
"""
