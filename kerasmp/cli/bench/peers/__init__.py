"""The parts of the benchmark that differ between frameworks: the steps, and the peers."""

import importlib

from kerasmp.backend import devices
from kerasmp.cli.bench.work import Framework


def load() -> Framework:
    return importlib.import_module(f"{__name__}.on_{devices.name}").FRAMEWORK
