"""Splitting rows into training, validation and test sets: at random, by whole groups, in time, or as a column says."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from ci_measures.core import checks
from ci_measures.data.tables.columns import Column
from ci_measures.data.tasks import copies
from ci_measures.data.units import MIN_GROUPS
from ci_measures.datasets.batch import Batch

Sets: TypeAlias = dict[str, np.ndarray]  # positions of rows, by the set's name

SHARES = {"test": 0.2, "validation": 0.1}
MIN_SPLIT_ROWS = 20
_SPELLINGS = {"train": ("train", "training"), "validation": ("validation", "valid", "val", "dev"), "test": ("test",)}
_MOST_HELD_OUT = 0.5  # the share of groups that may be held out to make the sets large enough to test


def split_sizes(rows: int, shares: Mapping[str, float], most: float = math.inf) -> dict[str, int]:
    sizes = {name: int(max(min(round(rows * share), most), MIN_SPLIT_ROWS)) for name, share in shares.items()}
    if rows - sum(sizes.values()) < MIN_SPLIT_ROWS:
        raise ValueError(f"too few rows: {rows}, and training, validation and test each need {MIN_SPLIT_ROWS}")
    return sizes


def _checked(sets: Sets, cause: str) -> Sets:
    for name, rows in sets.items():
        if len(rows) < MIN_SPLIT_ROWS:
            raise ValueError(f"{cause} leaves {len(rows)} rows for {name}, and each set needs {MIN_SPLIT_ROWS}")
    return sets


def _shuffled(masks: Mapping[str, np.ndarray], rng: np.random.Generator) -> Sets:
    """Return each set's rows shuffled. A batch takes one row from each stretch, so the order must be random."""
    return {name: rng.permutation(np.flatnonzero(mask)) for name, mask in masks.items()}


def _whole_units(ranks: np.ndarray, least: Mapping[str, tuple[int, int]]) -> dict[str, np.ndarray]:
    """Return a mask for each set, which takes whole units until it has its `least` units and rows.

    `ranks` numbers each row's unit, in the order in which the units are taken. Training gets those that are left.
    """
    rows_before, masks, start = np.append(0, np.bincount(ranks).cumsum()), {}, 0
    for name, (units, rows) in least.items():
        enough_rows = int(np.searchsorted(rows_before, rows_before[start] + rows))
        end = min(max(start + units, enough_rows), len(rows_before) - 1)
        masks[name], start = (start <= ranks) & (ranks < end), end
    return {**masks, "train": ranks >= start}


def at_random(first_copies: np.ndarray, shares: Mapping[str, float], seed: int) -> Sets:
    """Return random sets, in which each row is with its first copy."""
    order = np.random.default_rng(seed).permutation(len(first_copies))
    ranks = np.unique(np.argsort(order)[first_copies], return_inverse=True)[1]
    masks = _whole_units(ranks, {name: (1, rows) for name, rows in split_sizes(len(order), shares).items()})
    return _checked({name: order[mask[order]] for name, mask in masks.items()}, "keeping each row with its copies")


def _group_counts(groups: int, shares: Mapping[str, float]) -> dict[str, int]:
    """Return each set's number of groups: its share, raised to what a test needs if training can spare that."""
    counts = {name: max(round(groups * share), 1) for name, share in shares.items()}
    for name in counts:
        raised = {**counts, name: max(counts[name], MIN_GROUPS)}
        counts = raised if sum(raised.values()) <= _MOST_HELD_OUT * groups else counts
    return counts


def by_groups(groups: np.ndarray, shares: Mapping[str, float], seed: int) -> Sets:
    """Return random sets of whole groups."""
    distinct, codes = np.unique(groups, return_inverse=True)
    rng = np.random.default_rng(seed)
    least = {name: (count, MIN_SPLIT_ROWS) for name, count in _group_counts(len(distinct), shares).items()}
    masks = _whole_units(rng.permutation(len(distinct))[codes], least)
    return _checked(_shuffled(masks, rng), f"a split of {len(codes):,} rows in {len(distinct):,} groups")


def in_time(time: np.ndarray, shares: Mapping[str, float], seed: int) -> Sets:
    """Return consecutive sets, of which the first in `shares` has the latest rows. Rows of one time stay together."""
    distinct, latest_first = np.unique(-time, return_inverse=True)
    masks = _whole_units(latest_first, {name: (1, rows) for name, rows in split_sizes(len(time), shares).items()})
    cause = f"a split of {len(time):,} rows at {len(distinct):,} different times"
    return _checked(_shuffled(masks, np.random.default_rng(seed)), cause)


def drawn(
    rows: Batch, groups: np.ndarray | None, time: np.ndarray | None, shares: Mapping[str, float], seed: int
) -> Sets:
    """Return sets of whole groups if there are groups, or else sets in time, or else random ones."""
    if groups is not None:
        return by_groups(groups, shares, seed)
    if time is not None:
        return in_time(time, shares, seed)
    return at_random(copies.first_copies(rows.inputs, rows[1:]), shares, seed)


def _sets_by_spelling(name: str, levels: Sequence[str]) -> dict[str, str]:
    known = {spelling: part for part, spellings in _SPELLINGS.items() for spelling in spellings}
    if unknown := [level for level in levels if level.lower() not in known]:
        raise ValueError(
            f"the split column {name} holds {unknown[0]!r}, which is not train, validation or test. For folds or "
            "codes, name the held-out ones with task.test_values, and optionally task.validation_values"
        )
    return {level: known[level.lower()] for level in levels}


def _sets_by_value(name: str, levels: Sequence[str], held_out: Mapping[str, Sequence[object]]) -> dict[str, str]:
    sets = dict.fromkeys(levels, "train")
    for part, values in held_out.items():
        for value in map(str, values):
            checks.one_of(f"value of {name}", value, levels)
            if sets[value] not in ("train", part):
                raise ValueError(f"{name}={value} is in both task.test_values and task.validation_values")
            sets[value] = part
    held = {level.casefold(): level for level, part in sets.items() if part != "train"}
    for level, part in sets.items():
        if part == "train" and level.casefold() in held:
            raise ValueError(
                f"{name} has {level!r} beside the held-out {held[level.casefold()]!r}; list both, or rename one"
            )
    return sets


def as_marked(column: Column, held_out: Mapping[str, Sequence[object]], seed: int) -> Sets:
    """Return the sets that a column names, or that its values in `held_out` mark. Validation may be absent."""
    labels = column.labels()
    levels = list(dict.fromkeys(labels))
    if any(held_out.values()):
        sets = _sets_by_value(column.name, levels, held_out)
    else:
        sets = _sets_by_spelling(column.name, levels)
    marks = np.array([sets[label] for label in labels])
    masks = {part: marks == part for part in (*SHARES, "train") if part != "validation" or part in sets.values()}
    return _checked(_shuffled(masks, np.random.default_rng(seed)), f"the split column {column.name}")
