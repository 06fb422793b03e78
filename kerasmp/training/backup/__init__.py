"""`BackupAndRestore`, which lets a run that was cut off resume at the same batch.

Start reading at `callback.py`.
"""
