"""Implements `NumericsGuard`, which undoes bad batches, cures overflows and stops a stuck run.

Start at `guarded_fit.py`. `rollback.py` is the only part that runs inside the training step.
"""
