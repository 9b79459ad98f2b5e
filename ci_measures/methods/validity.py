"""The warnings that put a result in doubt."""

import enum

_OPENING = "A small p-value cannot be trusted here: "
_POOR = f"{_OPENING}both regressions are poor: "
_MORE_ROWS = "More rows, extra (X, Y) or (Z, Y) pairs, or fewer or better-chosen conditioning columns would help."
_THE_DEFAULT = "Use method='auto'; more rows for the regressions would help too."


class ValidityWarning(enum.StrEnum):
    """A reason why a p-value may be too small. It is also the text of its warning, which says what would help."""

    REPEATED_UNITS = (
        f"{_OPENING}rows repeat in blocks with the same conditioning values, as when a unit appears several times. "
        "Name the unit with groups= (--groups). If a conditioning column holds codes, make it a category."
    )
    COPIES = (
        f"{_OPENING}many rows are exact copies of others, as after a join or a resampling. Drop the copies, or name "
        "the unit with groups= (--groups)."
    )
    SERIAL = (
        f"{_OPENING}the residuals of both sides are serially dependent in the order of the rows. If the rows are in "
        "time, name it with time= (--time); if neighbouring rows belong to one unit, name that with groups= "
        "(--groups). A panel needs both."
    )
    ORDERED = (
        f"{_OPENING}the residuals of both sides follow the order of the rows. If the rows are in time or repeat a "
        "unit, say so with time= (--time) or groups= (--groups). If they are only sorted, shuffle them."
    )
    RECURRING_UNITS = (
        f"{_OPENING}the same units seem to recur from one time to the next. Name them with groups= (--groups) as well."
    )
    WANDERING = (
        f"{_OPENING}both series wander, or change so slowly that they hold few independent stretches. Test their "
        "differences, or condition on more of their past (see ci_measures.lagged). In a panel of few units, "
        "condition on the unit too."
    )
    FEW_GROUPS = f"{_OPENING}there are too few groups, so their rows were taken as independent. Hold out more groups."
    LARGE_BIAS = f"{_POOR}an error that they share may explain most of the residuals' covariance. {_MORE_ROWS}"
    POOR_REGRESSIONS = f"{_POOR}neighbouring rows have similar residuals. {_THE_DEFAULT}"
    IN_SAMPLE = f"{_OPENING}the regressions were fitted on the rows that are tested. {_THE_DEFAULT}"
    GIVEN_TIME = f"{_OPENING}this test cannot fit the effect of a time that it is given. Use method='auto'."
    ONE_REGRESSION = f"{_OPENING}CIRCE has one regression, whose error alone can make it reject. {_THE_DEFAULT}"

    __repr__ = str.__repr__


UNNAMED_STRUCTURE = (
    ValidityWarning.REPEATED_UNITS,
    ValidityWarning.COPIES,
    ValidityWarning.SERIAL,
    ValidityWarning.ORDERED,
)  # these ask for groups or time
SUSPECT_PVALUE = 0.1  # a larger one is no finding, so it does no harm if it is too small
