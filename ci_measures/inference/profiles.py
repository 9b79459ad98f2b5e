"""How the effect size varies along the columns of Y."""

import dataclasses

import numpy as np

from ci_measures.core.arrays import sample_indices
from ci_measures.inference.query import Query
from ci_measures.methods.report import Effect

_PROFILE_COLUMNS, _PROFILE_BINS = 6, 8
_QUANTILE_ROWS = 8192


@dataclasses.dataclass(frozen=True)
class Profile:
    """The squared effect size along one column of Y, with standard errors."""

    column: str
    places: tuple[float | str, ...]
    values: tuple[float, ...]
    errors: tuple[float, ...]


def profiles(effect: Effect, query: Query) -> tuple[Profile, ...]:
    """Return the squared effect size within bins, for the columns of Y along which it varies most."""
    found = []
    for column, own in zip(query.y.values[effect.rows].T, query.y_types, strict=False):
        name, levels = own.name, own.levels
        edges = np.unique(
            np.quantile(column[sample_indices(len(column), _QUANTILE_ROWS)], np.linspace(0, 1, _PROFILE_BINS + 1)[1:-1])
        )
        bins = column.astype(int) if levels else np.searchsorted(edges, column)
        counts = np.bincount(bins)
        used = np.flatnonzero(counts)
        means = np.bincount(bins, effect.by_row) / counts.clip(1)
        errors = np.sqrt(np.bincount(bins, (effect.by_row - means[bins]) ** 2)) / counts.clip(1)
        places = [levels[i] for i in used] if levels else np.bincount(bins, column / counts[bins])[used].tolist()
        profile = Profile(name, tuple(places), tuple(means[used].tolist()), tuple(errors[used].tolist()))
        found.append((counts @ (means - effect.by_row.mean()) ** 2 / len(used), profile))
    return tuple(profile for _, profile in sorted(found, key=lambda item: -item[0])[:_PROFILE_COLUMNS])
