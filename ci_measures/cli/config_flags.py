"""Parses the flags that `train` and `sweep` share, through absl and `ml_collections.config_flags`."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from absl import flags
from ml_collections import ConfigDict, config_flags

from ci_measures.runs.config import default_config
from ci_measures.system import overrides


class _FieldParser(flags.ArgumentParser):
    """Reads a value as a sweep does: `a,b` is a tuple, `1e3` a whole number, and `None` clears a field."""

    def __init__(self, kind: type) -> None:
        self.kind = kind

    def parse(self, argument: Any) -> Any:
        return overrides.converted(argument, self.kind)


def common(workdir: str) -> flags.FlagValues:
    """Return the flags that both commands have. `workdir` is the default folder."""
    options = flags.FlagValues()
    flags.DEFINE_string("config", None, "FILE[:VARIANT]; by default non-linear dSprites and the constraint", options)
    flags.DEFINE_string("workdir", workdir, "the folder of the results", options)
    flags.DEFINE_bool("help", False, "show this", options, short_name="h")
    return options


def _parsed(options: flags.FlagValues, arguments: Sequence[str], known_only: bool) -> list[str]:
    try:
        return options(["ci-measures", *arguments], known_only=known_only)[1:]
    except flags.Error as error:
        raise ValueError(str(error)) from None


def _with_values(arguments: list[str]) -> Iterator[str]:
    """Rewrite `--a.b value` and a bare `--a.b` as `--a.b=value`. absl cannot tell them apart for an unknown flag."""
    while arguments:
        argument = arguments.pop(0)
        if re.fullmatch(r"--\w+\.[^=]+", argument):
            argument += "=" + (arguments.pop(0) if arguments and not arguments[0].startswith("--") else "true")
        yield argument


def parse(options: flags.FlagValues, arguments: Sequence[str], description: str | None) -> list[str]:
    """Set `options`, and return the other arguments."""
    rest = _parsed(options, list(_with_values(list(arguments))), known_only=True)
    if options.help:
        print(description, *(options.module_help(module) for module in options.flags_by_module_dict()), sep="\n")
        raise SystemExit(0)
    return list(_with_values(rest))  # those from a --flagfile too


def take_prefixed(prefix: str, arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Return the values of the `--prefix.name=value` flags, and the other arguments."""
    matches = {argument: re.fullmatch(rf"--{prefix}\.([^=]+)=(.*)", argument, re.DOTALL) for argument in arguments}
    return {m[1]: m[2] for m in map(matches.get, arguments) if m}, [a for a in arguments if not matches[a]]


def changes(config: ConfigDict, arguments: Sequence[str]) -> dict[str, Any]:
    """Return the fields that `--config.FIELD=VALUE` flags set. No other argument may be left."""
    fields, unknown = take_prefixed("config", arguments)
    if unknown:
        raise ValueError(f"unknown argument {unknown[0]!r}; config fields are set with --config.FIELD=VALUE")
    overrides.check_fields(config, fields)
    for kind in (int, float, tuple):
        config_flags.register_flag_parser_for_type(kind, _FieldParser(kind))
    typed = [f"--config.{field}={text}" for field, text in fields.items() if not overrides.is_open(field)]
    options = flags.FlagValues()
    config_flags.DEFINE_config_dict("config", copy.deepcopy(config), flag_values=options, sys_argv=typed)
    _parsed(options, typed, known_only=False)
    untyped = {field: overrides.untyped(text) for field, text in fields.items() if overrides.is_open(field)}
    return dict(overrides.flatten(config_flags.get_override_values(options["config"]))) | untyped


def load_config(name: str | None, changes: Mapping[str, Any]) -> tuple[ConfigDict, dict[str, Any]]:
    """Return the config with some changes, and the other names in its file. A file that defines `run` is a study."""
    config, names = overrides.load_file(name) if name else (default_config(), {})
    if "run" not in names:
        config = overrides.updated(default_config(), dict(overrides.flatten(config)))
    return overrides.updated(config, changes), names
