"""What the benchmark runs in each framework's own terms: its steps, and its best optimizer."""

import importlib

from kerasmp.backend import devices
from kerasmp.cli.bench.work import Framework


def load() -> Framework:
    return importlib.import_module(f"{__name__}.on_{devices.name}").FRAMEWORK
