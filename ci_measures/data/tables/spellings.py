"""Levels that may not be what they seem: one label typed in two ways, or a mark for a missing value."""

import collections
import re
import unicodedata

from ci_measures.data.tables.columns import Column
from ci_measures.data.tables.options import Flag, command_flag

_TYPOGRAPHY = str.maketrans("’‘–—", "''--")
_MARKS = {"*", "-", "--", ".", "–", "—"}
_ERROR = re.compile(r"#[A-Z/0]+[!?]|\\N")  # a spreadsheet's, or a database dump's null


def folded(level: str) -> str:
    """Return the level without its letter case, spacing and typography."""
    return " ".join(unicodedata.normalize("NFKC", level).translate(_TYPOGRAPHY).casefold().split()).rstrip(".") or level


def merged(column: Column) -> Column:
    """Return the column with each label in its commonest spelling."""
    counts = collections.Counter(column.labels() if column.levels else ())
    commonest = {folded(level): level for level, _ in reversed(counts.most_common())}
    return column.relabelled(lambda level: commonest.get(folded(level), level))


def remarks(column: Column, flag: Flag = command_flag) -> list[str]:
    """Return warnings about how a column was read."""
    found, seen, levels = [column.note] * bool(column.note), dict[str, str](), column.levels or ()
    if twin := next((level for level in levels if seen.setdefault(folded(level), level) != level), None):
        remedy = f"If they are one, spell them alike ({flag('merge_spellings')})."
        found.append(f"In {column.name}, {seen[folded(twin)]!r} and {twin!r} count as different levels. {remedy}")
    signs = [level for level in levels if not any(map(str.isalnum, level))]
    marks = [sign for sign in signs if len(signs) == 1 and sign in _MARKS] + list(filter(_ERROR.fullmatch, levels))
    remedy = f"If it marks a missing value, blank it ({flag('missing')})."
    return found + [f"In {column.name}, {mark!r} counts as a level. {remedy}" for mark in marks]
