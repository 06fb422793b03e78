"""Loads Keras: checks its backend, and keeps TensorFlow quiet under the `kerasmp` command."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path


def _started_as_command() -> bool:
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # Python is still locating the module that it was asked to run.
        return sys.orig_argv[-len(sys.argv)] in ("kerasmp", "-mkerasmp")
    return Path(program).name in ("kerasmp", "kerasmp.exe")


@contextlib.contextmanager
def _native_logs_muted() -> Iterator[None]:
    """TensorFlow writes its first lines to the descriptor before it reads any log setting."""
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    stderr = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def _require_tensorflow(backend: str) -> None:
    if backend != "tensorflow":
        raise ImportError(
            f"kerasmp needs Keras on the TensorFlow backend. Received: backend={backend!r}. "
            "Set KERAS_BACKEND=tensorflow before Keras is imported."
        )


# Both entry points import the package before any code of the command runs, so this is the only
# place early enough. A program that imports kerasmp keeps its own log settings.
_quiet = _started_as_command() and "TF_CPP_MIN_LOG_LEVEL" not in os.environ

if "keras" not in sys.modules:
    _require_tensorflow(os.environ.get("KERAS_BACKEND") or "tensorflow")
with _native_logs_muted() if _quiet else contextlib.nullcontext():
    import keras
_require_tensorflow(keras.backend.backend())
