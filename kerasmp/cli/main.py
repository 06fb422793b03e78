"""Finds the command, parses its flags, and turns a usage error into one line and status 2."""

import re
import sys
import textwrap
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from absl import flags

from kerasmp._internal import tables, validation
from kerasmp._version import __version__
from kerasmp.cli import compare, convert, demo, diagnose
from kerasmp.cli.bench import command as bench
from kerasmp.cli.selftest import command as selftest

# Each module has a docstring, which is its help text, and `ARGUMENTS`, `define(flag_values)` and
# `run(flag_values, *arguments)`.
_COMMANDS: dict[str, ModuleType] = {
    "demo": demo,
    "bench": bench,
    "selftest": selftest,
    "compare": compare,
    "diagnose": diagnose,
    "convert": convert,
}
_HELP = {"-h", "--help", "help"}


def main(argv: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name == "--version":
        print(f"kerasmp {__version__}")
        return 0
    if name in _HELP:
        print(_overview())
        return 0
    try:
        return _run(validation.one_of("command", name, _COMMANDS), rest)
    except (ValueError, OSError, ImportError, NotImplementedError, flags.Error) as error:
        print(f"kerasmp: error: {_one_line(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _run(name: str, argv: list[str]) -> int:
    command = _COMMANDS[name]
    values = flags.FlagValues()
    command.define(values)
    if {"-h", "--help"} & set(argv):
        print(_help(name, values))
        return 0
    _, *arguments = values([name, *argv])
    if len(arguments) != len(command.ARGUMENTS):
        raise ValueError(f"Usage: {_usage(name)}. Received the arguments {arguments}.")
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        return command.run(values, *arguments)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    """Prints a warning without the file and the line of code, which mean nothing to the user."""
    print(f"kerasmp: warning: {_one_line(message)}", file=sys.stderr)


def _overview() -> str:
    lines = [f"  {name:10}{_about(name).splitlines()[0]}" for name in _COMMANDS]
    return "\n".join(
        [
            "Mixed-precision training for Keras 3, on TensorFlow, JAX and PyTorch.\n",
            "Usage: kerasmp COMMAND [flags]\n",
            *lines,
            "\n`kerasmp COMMAND --help` lists its flags, and `kerasmp --version` the version.",
        ]
    )


def _help(name: str, values: flags.FlagValues) -> str:
    lines = [_about(name), "", f"Usage: {_usage(name)}", ""]
    for flag in (values[key] for key in values):
        default = f" Default: {flag.default_unparsed}." if flag.default else ""
        head = f"  --{flag.name:14}"
        lines += textwrap.wrap(
            flag.help + default, 90, initial_indent=head, subsequent_indent=" " * 18
        )
    return "\n".join(lines)


def _about(name: str) -> str:
    return (_COMMANDS[name].__doc__ or name).strip()


def _usage(name: str) -> str:
    return " ".join(["kerasmp", name, *_COMMANDS[name].ARGUMENTS, "[flags]"])


def _one_line(error: Exception | str) -> str:
    # Keras colours its messages, and appends the arguments of the call.
    text = re.sub(r"\x1b\[\d+m", "", str(error)).split("Arguments received by")[0]
    return tables.printable(" ".join(text.split()))
