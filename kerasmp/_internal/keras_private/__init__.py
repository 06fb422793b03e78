"""Every use of a private name of Keras that is the same on all backends, by subject.

When a Keras release moves one, this is the folder to mend. Ruff refuses private names elsewhere.
"""
