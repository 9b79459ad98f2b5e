"""Numbers and dates as people write them. Infinity marks a cell that does not fit the notation being tried."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ci_measures.core.integers import FEW_CLASSES
from ci_measures.data.revisions import revised
from ci_measures.data.tables.columns import looks_numeric

MARKS = ".,"
_THOUSANDS = {".": ",", ",": "."}  # for each decimal mark
MISSING = re.compile(
    r"[$€£¥₹]?\s*[-–—.]\s*[$€£¥₹]?|n/?a|n\.a\.|nan|none|null|nil|missing|[-+]?inf(inity)?"
    r"|#(N/A|NV|(DIV/0|VALUE|WERT|REF|NUM|NULL)!|NAME\?)",
    re.IGNORECASE,
)
_UNIT = re.compile(r"[$€£¥₹%]|\b(?:USD|EUR|GBP|CHF)\b")
_FORMATS = {
    mark: re.compile(
        rf"[-+]?((\d+|[1-9]\d{{0,2}}([{other} '’]\d{{2,3}})*[{other} '’]\d{{3}})([{mark}]\d*)?|[{mark}]\d+)"
        r"([eE][-+]?\d+)?"
    )
    for mark, other in _THOUSANDS.items()
}
_TO_ASCII = str.maketrans("−\xa0\u202f０１２３４５６７８９．，－＋％￥", "-  0123456789.,-+%¥")
_SAME_DIGITS = str.maketrans("23456789", "11111111")
_TO_PLAIN = {mark: str.maketrans(mark, ".", f"{other} '’") for mark, other in _THOUSANDS.items()}
_TRAILING_ZERO = re.compile(r"\d+\.\d+0")

ORDERS = ("dmy", "mdy", "ymd")
_NUMERIC_DATE = re.compile(r"(\d\d?)[-/. ]+(\d\d?)[-/. ]+(\d{4}|\d\d)(,?[T ].*)?")
TIME_OF_DAY = re.compile(r"\d\d?:\d\d.*")
DURATION = re.compile(r"(\d{1,5} days?,? )?\d{1,5}:[0-5]\d:[0-5]\d(\.\d+)?")
_UNAMBIGUOUS_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ]*[^\W\d]{3,9}[-/., ]*(\d{4}|\d\d)|[^\W\d]{3,9}\.? \d\d?,? \d{4})(,?[T ].*)?"
)
_PERIOD = re.compile(
    r"(19|20)\d\d(-0[1-9]|-1[0-2]|-?Q[1-4])|(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*[- ](19|20)\d\d"
)
_UTC_OFFSET = re.compile(r":\d\d[.\d]* ?(?:GMT|UTC)?([-+])(\d\d?):?(\d\d)?$")
_SHORT_YEAR = re.compile(r"\d\d?([-/. ]+\d\d?[-/. ]+|[-/. ]*[^\W\d]{3,9}[-/., ]*)\d\d(?!\d)")
_CENTURY_TURN = 69  # as in POSIX, the years 69 to 99 are of the last century


def _without_decoration(text: str) -> str:
    """Return a number without its currency, percent sign, accountant's brackets, or Excel's marks for text."""
    text = _UNIT.sub("", text.translate(_TO_ASCII))
    text = text.removeprefix("'").removeprefix('="').removesuffix('"').strip()
    return re.sub(r"^([-+]) +", r"\1", re.sub(r"^\( *(.*?) *\)$|^(.*?) *-$", r"-\1\2", text))


def number(text: str, mark: str, units: set[str]) -> float:
    """Return the number that the text is with this decimal mark, and add its unit, or "", to `units`."""
    if not _FORMATS[mark].fullmatch(bare := _without_decoration(text)):
        return np.inf
    units.update(_UNIT.findall(text) or [""])
    return float(bare.translate(_TO_PLAIN[mark])) / (100 if "%" in text else 1)


def plain_numbers(cells: pa.Array, mark: str, units: set[str]) -> pa.Array:
    """Return what `number` would for all cells at once, but NaN for those with a unit or a thousands mark."""
    is_plain = pc.match_substring_regex(cells, rf"^-?\d+([{mark}]\d+)?([eE][-+]?\d+)?$")
    if is_plain.true_count:
        units.add("")
    return pc.if_else(is_plain, pc.replace_substring(cells, mark, "."), "nan").cast(pa.float64())


def evident_marks(sample: list[str]) -> str:
    """Return each decimal mark that is the only one to fit some of these cells."""
    shapes = {text.translate(_SAME_DIGITS) for text in sample}  # far fewer to try than the cells
    fitting = {"".join(mark for mark in MARKS if number(shape, mark, set()) != np.inf) for shape in shapes}
    return "".join(mark for mark in MARKS if mark in fitting)


@revised
def may_have_thousands_points(sample: list[str]) -> bool:
    """Return whether cells such as 988 stand beside 1.234. Decimals of a fixed length would all have their point."""
    numbers = list(map(_without_decoration, sample))
    return all(any(re.fullmatch(form, text) for text in numbers) for form in (r"-?\d{2,3}", r"-?\d+\.\d{3}"))


def are_numbers(sample: list[str]) -> bool:
    """Return whether most cells are numbers. Many different ones with a unit, such as 70 kg, count too."""
    if sum(looks_numeric(text) or looks_numeric(_without_decoration(text)) for text in sample) > len(sample) / 2:
        return True
    with_unit = sum(bool(re.fullmatch(r"[-+]?\d[\d.,]* ?\D{1,6}", text)) for text in sample)
    return with_unit > max(FEW_CLASSES, len(sample) / 2)


@revised
def label_spellings(sample: list[str]) -> tuple[str, str] | None:
    """Return two labels that numbers would merge or negate: the versions 1.1 and 1.10, or the grades 1 and 1-."""
    if (signed := [text for text in sample if text.endswith("-")]) and all(len(text) == 2 for text in signed):
        return signed[0][0], signed[0]
    cells, padded = set(sample), [text.split(".") for text in filter(_TRAILING_ZERO.fullmatch, sample)]
    # Versions count up from 1. So 1.05 is a measurement, and so is 1.50 unless 1.21 to 1.49 all occur.
    counts_up = all(f"{major}.{count}" in cells for major, minor in padded for count in range(21, int(minor)))
    if not counts_up or re.search(r"\.0\d", " ".join(sample)):
        return None
    return next(((text[:-1], text) for text in map(".".join, padded) if text[:-1] in cells), None)


@revised
def are_periods(sample: list[str]) -> bool:
    """Return whether every cell is a month or a quarter. A majority is not enough: 2011-12 may be a season."""
    return bool(sample) and all(map(_PERIOD.fullmatch, sample))


def are_dates(sample: list[str]) -> bool:
    any_form = re.compile("|".join(form.pattern for form in (_UNAMBIGUOUS_DATE, _NUMERIC_DATE, TIME_OF_DAY, DURATION)))
    return are_periods(sample) or len(list(filter(any_form.fullmatch, sample))) > len(sample) / 2


def iso_seconds(cells: pa.Array) -> np.ndarray:
    """Return the seconds since 1970 for all cells at once, but NaN for those that are not ISO dates."""
    texts = pc.if_else(pc.match_substring_regex(cells, r"^\d{4}-\d\d-\d\d"), cells, None).to_pylist()
    moments = pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce").tz_localize(None).to_numpy()
    return (moments - np.datetime64(0, "s")) / np.timedelta64(1, "s")


@revised
def timestamp(text: str) -> float:
    """Return the seconds since 1970. pandas would take GMT+2 to lie west of Greenwich, as POSIX does."""
    return pd.Timestamp(re.sub(r"(GMT|UTC)(?=[-+]\d)", "", text)).timestamp()


def utc_offset(text: str) -> float:
    """Return the seconds by which a time such as 09:30-04:00 is ahead of UTC, or 0 if it does not say."""
    if not (match := _UTC_OFFSET.search(text)):
        return 0.0
    return float(f"{match[1]}1") * (3600 * int(match[2]) + 60 * int(match[3] or 0))


def seconds(text: str, order: str) -> float:
    """Return a date or time in seconds. `order` is fixed, because pandas would guess one for each cell."""
    if DURATION.fullmatch(text):
        return pd.Timedelta(text).total_seconds()
    if match := _NUMERIC_DATE.fullmatch(text):
        year, month, day = (int(match[order.index(field) + 1]) for field in "ymd")
        year += 0 if year > 99 else 1900 if year >= _CENTURY_TURN else 2000
        text = f"{year}-{month:02}-{day:02}{match[4] or ''}" if month <= 12 and day <= 31 else ""
    elif TIME_OF_DAY.fullmatch(text):
        text = f"1970-01-01 {text}"
    try:
        if _PERIOD.fullmatch(text):
            return pd.Period(text).start_time.timestamp()
        return timestamp(text) if _UNAMBIGUOUS_DATE.fullmatch(text) else np.inf
    except (ValueError, OverflowError):
        return np.inf


@revised
def with_short_year(sample: list[str]) -> str | None:
    return next(filter(_SHORT_YEAR.match, sample), None)
