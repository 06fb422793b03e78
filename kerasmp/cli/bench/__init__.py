"""`kerasmp bench`, which measures speed and memory beside peers. `command.py` lists the suites."""
