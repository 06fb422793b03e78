"""Starts the `kerasmp` command without the frameworks' start-up messages.

This module lies outside the package, because importing the package loads Keras before any of our
code could run.
"""

import os


def main() -> int:
    if "TF_CPP_MIN_LOG_LEVEL" not in os.environ:  # Otherwise the user has chosen what to see.
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
        _import_keras_quietly()
    from kerasmp.cli.main import main as run

    return run()


def _import_keras_quietly() -> None:
    """Imports Keras with the standard error stream closed off.

    TensorFlow writes its first lines straight to that descriptor, before it reads any log setting.
    """
    stderr = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        import keras  # noqa: F401
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
