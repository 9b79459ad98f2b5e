"""The types of a table's columns, which are inferred once, stored with a model, and applied to every later table."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from ci_measures.core import checks
from ci_measures.data.revisions import revised
from ci_measures.data.tables import columns, spellings
from ci_measures.data.tables.columns import BLANK, Column

if TYPE_CHECKING:  # it imports pandas, which is slow
    from ci_measures.data.tables.files import Table


def parse_types(entries: Sequence[str]) -> dict[str, str]:
    """Return each column's type, from entries such as "zipcode:category"."""
    for entry in entries:
        checks.one_of(f"COLUMN:TYPE, {entry!r}, with type", entry.split(":")[-1], ("number", "category", "verbatim"))
    return {name: kind for name, _, kind in (entry.rpartition(":") for entry in entries)}


def _describe(column: Column) -> str:
    if column.levels is None:
        return f"number, {column.text(np.fmin.reduce(column.values))} to {column.text(np.fmax.reduce(column.values))}"
    return (
        f"category, {len(column.levels):,} levels ({', '.join(column.levels[:4])}{', ...' * (len(column.levels) > 4)})"
    )


@revised
def level_finder(levels: Sequence[str], merge_spellings: bool) -> Callable[[str], str]:
    """Return a function from a new label to the level that it stands for, or else to itself."""

    def key(label: str) -> str:  # pandas and spreadsheets turn True into 1, and 1 into 1.0
        label = {"true": "1", "false": "0"}.get(label.lower(), label.removesuffix(".0"))
        return spellings.folded(label) if merge_spellings else label

    alike = {key(level): level for level in levels}
    return lambda label: alike.get(key(label), label)


def _as_category(column: Column, levels: Sequence[str], merge_spellings: bool) -> Column:
    """Return the column with each label matched to a known level. A new one is kept, unless it means missing."""
    exact = dict.fromkeys([*columns.MISSING_TEXT, BLANK]) | {level: level for level in levels}
    nearest = level_finder(levels, merge_spellings)
    return column.relabelled(lambda label: exact.get(label, nearest(label)), exact[BLANK])


def _as_number(column: Column, measures: str | None) -> Column:
    if column.levels is not None:  # text, which would have been typed as numbers in a longer table
        try:
            column = columns.number(column.name, np.array([label or "nan" for label in column.labels()], float))
        except ValueError as error:
            raise ValueError(f"{column.name} must hold {measures or 'numbers'}, as it did before") from error
    if measures is None or column.measures in measures.split(" or ") or np.isnan(column.values).all():
        return column
    change = f"{column.name} holds {column.measures}, where the first table had {measures}"
    if {measures, column.measures} != {"numbers", "percentages"}:
        raise ValueError(f"{change}; write it as it was there")
    return dataclasses.replace(column, note=f"{change}. 60% counts as 0.6: check that they agree.")


class Schema(NamedTuple):
    """The types of a table's columns, one entry for each. It is pickled, so a new field goes last, with a default."""

    levels: Sequence[Sequence[str] | None]  # None for numbers
    names: Sequence[str] = ()
    measures: Sequence[str | None] = ()  # as in `Column`; several that are accepted are joined by " or "
    decimals: Sequence[str | None] = ()
    descriptions: Sequence[str] = ()
    date_orders: Sequence[str | None] = ()

    @classmethod
    def infer(cls, found: Iterable[Column]) -> Self:
        entries = ((c.levels, c.name, c.measures, c.decimal, _describe(c), c.date_order) for c in found)
        return cls(*zip(*entries, strict=True))

    @classmethod
    def from_json(cls, entries: Sequence[Mapping[str, Any]]) -> Self:
        keys = ("levels", "measures", "decimal", "date_order")
        levels, measures, decimals, orders = ([entry.get(key) for entry in entries] for key in keys)
        return cls(levels, [entry["name"] for entry in entries], measures, decimals, date_orders=orders)

    @property
    def categorical(self) -> list[bool]:
        return [levels is not None for levels in self.levels]

    def apply(self, later: Iterable[Column], merge_spellings: bool = False) -> list[Column]:
        """Return a later table's columns, typed as the first's were. Read the `categorical` ones as labels first."""
        return [
            _as_number(column, measures) if levels is None else _as_category(column, levels, merge_spellings)
            for column, levels, measures in itertools.zip_longest(later, self.levels, self.measures)
        ]

    def read(self, table: "Table") -> list[Column]:
        """Return a later file's columns, typed as the first's were."""
        marks, options = set(self.decimals) - {None}, table.options
        if len(marks) == 1:  # a cell such as 4.500 is ambiguous, unless this file suggests the first's decimal mark
            mark = marks.pop() if marks == {options.file_decimal or ","} else None
            options = options._replace(file_decimal=mark, is_decimal_assumed=False)
        orders = dict(zip(self.names, self.date_orders, strict=False))
        options = options._replace(usual_orders=orders)
        types = {n: "number" if found is None else "verbatim" for n, found in zip(self.names, self.levels, strict=True)}
        return self.apply(table._replace(options=options).columns(self.names, types).values(), options.merge_spellings)

    def __str__(self) -> str:
        width = max(map(len, self.names), default=0)
        return "\n".join(f"  {name:{width}}  {text}" for name, text in zip(self.names, self.descriptions, strict=False))
