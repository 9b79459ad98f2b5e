"""The `ci-measures` command. It picks the subcommand, and prints any error as one line."""

import argparse
import importlib
import io
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn

from ci_measures.system import plugins

_COMMANDS = {
    "test": ("testing", "test conditional independence in a CSV, TSV, Excel or Parquet file"),
    "screen": ("screening", "find the columns of a file that a target depends on, given the others"),
    "train": ("training", "train a model to be independent of Z given Y"),
    "predict": ("prediction", "predict new rows from a finished run"),
    "sweep": ("sweeping", "run a grid of configs"),
}


class Parser(argparse.ArgumentParser):
    """An argument parser that raises its errors, so that `guarded` prints them as it does all others."""

    def __init__(self, program: str, description: str | None) -> None:
        super().__init__(program, description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see --help)")


def guarded(command: Callable[[Sequence[str]], int | None], arguments: Sequence[str]) -> int:
    """Run a command and return its exit status. A mistake is one line, but the user's code keeps its traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # redirected on Windows, it would be in a code page that lacks γ
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        return command(arguments) or 0
    except (ValueError, OSError, FloatingPointError, ModuleNotFoundError) as error:
        if plugins.passed_through_users_code(error):
            traceback.print_exc()
        named = isinstance(error, OSError) and error.filename
        message = f"{error.filename}: {error.strerror}" if named else str(error)  # type: ignore[union-attr]
        print("error:", " ".join(message.split()), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser("ci-measures", description="Is X independent of Z given Y?")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    module, _ = _COMMANDS[parser.parse_args(arguments[:1]).command]
    # Imported on demand, so that a test does not wait for Flax.
    return guarded(importlib.import_module(f"ci_measures.cli.{module}").run, arguments[1:])
