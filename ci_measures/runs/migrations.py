"""Reading the configs that earlier releases stored. Each function takes and returns a dict of dotted fields."""

from typing import Any

# With their defaults. Setting one of these made "circe" stand for the penalty that has it.
_PLAIN = {"normalized": True, "centered": True, "biased": False, "random_features": None, "select_bandwidth_y": ()}
_OF_ANY_PENALTY = ("gamma", "bandwidth_", "kernel_", "ridge", "rank", "kwargs.")


def _meaning_of_circe(fields: dict[str, Any]) -> str:
    section = {key.removeprefix("regularizer."): v for key, v in fields.items() if key.startswith("regularizer.")}
    if any(bool(section.get(key, default)) != bool(default) for key, default in _PLAIN.items()):
        return "plain_circe"
    is_penalty = any(key.startswith(_OF_ANY_PENALTY) and value not in (None, "") for key, value in section.items())
    return "normalized_circe" if is_penalty else "constraint"


def with_method_named(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields with "circe" replaced by the method that it stood for, and without `normalized`.

    A valid config of this release keeps its meaning, so a stored config and a new one can be compared after this.
    """
    named = {"regularizer.name": _meaning_of_circe(fields)} if fields.get("regularizer.name") == "circe" else {}
    return {key: value for key, value in (fields | named).items() if key != "regularizer.normalized"}


def upgraded(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a stored config's fields as this release names them. Every earlier release stored `normalized`."""
    if "regularizer.normalized" not in fields:
        return fields
    return with_method_named({"regularizer.name": "circe"} | fields)
