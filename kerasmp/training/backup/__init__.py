"""`BackupAndRestore`. Start at `callback.py`."""
