"""Which file a task reads, what each of its columns is for, and how its rows are split."""

import dataclasses
from collections.abc import Container, Mapping
from typing import Any, Self

from ci_measures.data.schema import parse_types
from ci_measures.data.tasks.splitting import SHARES

FILE_TASKS = ("table", "arrays")


@dataclasses.dataclass(frozen=True)
class FileSpec:
    """The fields of a config's `task` section that describe a user's file. docs/training.md explains each."""

    name: str = "table"
    path: str = ""
    ood: tuple[str, ...] = ()
    # What the model learns from.
    target: tuple[str, ...] = ()
    protected: tuple[str, ...] = ()
    given: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    use_protected: bool = True
    loss: str = "auto"
    types: tuple[str, ...] = ()
    drop_missing: bool = False
    # What describes the rows, and splits them.
    weights: str = ""
    key_columns: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    time: str = ""
    split_by: str = "auto"
    split: str = ""
    test_values: tuple[str, ...] = ()
    validation_values: tuple[str, ...] = ()
    validation_fraction: float = SHARES["validation"]
    test_fraction: float = SHARES["test"]
    # How a table is written.
    names: tuple[str, ...] = ()
    separator: str = ""
    decimal: str = ""
    encoding: str = ""
    sheet: str = ""
    dates: str = ""
    missing: tuple[str, ...] = ()
    merge_spellings: bool = False

    @classmethod
    def of(cls, section: Mapping[str, Any]) -> Self:
        return cls(**{field.name: section[field.name] for field in dataclasses.fields(cls)})

    def check(self) -> None:
        """Refuse a field that is missing or would have no effect, and a column that has two roles."""
        for field in ("path", "target", "protected"):
            if not getattr(self, field):
                raise ValueError(f"task.{field} is not set: give it with --config.task.{field}=...")
        for field in ("test_values", "validation_values"):
            if getattr(self, field) and not self.split:
                raise ValueError(f"task.{field} names values of the split column, but task.split is not set")
        if self.split_by != "auto" and not getattr(self, self.split_by):
            raise ValueError(f"task.split_by is {self.split_by}, but task.{self.split_by} is not set")
        roles = {"inputs": self.inputs, **self.roles}
        pairs = [("protected", "target"), ("protected", "given"), ("inputs", "target")]
        names = {**roles, "weights": [self.weights] if self.weights else []}
        for first, second in pairs + [("weights", role) for role in roles]:
            if shared := set(names[first]) & set(names[second]):
                raise ValueError(f"column {min(shared)!r} is in two roles, {first} and {second}")

    @property
    def roles(self) -> dict[str, list[str]]:
        """The names of the target's columns, of Z's ("protected") and of Y's ("given")."""
        return {"target": [*self.target], "protected": [*self.protected], "given": [*(self.given or self.target)]}

    @property
    def role_columns(self) -> list[str]:
        return [name for names in self.roles.values() for name in names]

    @property
    def declared_types(self) -> dict[str, str]:
        """The type of each column for which the user gave one, in `types` or through `loss`."""
        forced = {"classification": "labels", "squared": "number"}.get(self.loss)
        return {**(dict.fromkeys(self.target, forced) if forced else {}), **parse_types(self.types)}

    def metadata(self, present: Container[str] | None = None) -> dict[str, list[str]]:
        """Return the names of the columns that only describe rows. For a file to score, only those `present`."""
        metadata = {"groups": self.groups, "time": [self.time], "keys": self.key_columns, "weights": [self.weights]}
        metadata["split"] = [self.split] if present is None else []
        return {role: [n for n in names if n and (present is None or n in present)] for role, names in metadata.items()}
