"""Further pairs for one regression."""

import numpy as np
import pandas as pd
import pytest

from ci_measures import ci_test

pytestmark = pytest.mark.usefixtures("unchecked_shapes")


def test_columns_are_matched_by_name(rng):
    table = pd.DataFrame(rng.normal(size=(300, 4)), columns=list("abcz")).assign(c=rng.choice(["p", "q"], 300))
    table["x"] = table.a + table.z + rng.normal(size=300)
    tested, extra = table[:100], table[100:]

    def result(columns):
        return ci_test("x", "z", list("abc"), data=tested, extra_x=(extra.x, columns))

    assert result(extra[list("abc")]) == result(extra[list("cba")])
    assert result(extra[list("abc")]) == result(extra[list("cba")].rename(columns={"b": "unnamed"}))


def test_the_tested_rows_are_refused_as_extra_pairs_but_chance_ties_are_not(rng):
    x, z, y = rng.normal(size=(3, 400))
    with pytest.raises(ValueError, match="extra_x repeats 50 tested rows"):
        ci_test(x[:100], z[:100], y[:100], extra_x=(x[50:], y[50:]))
    x, y = x > 0, np.round(y, 1)
    assert ci_test(x[:100], z[:100], y[:100], extra_x=(x[100:], y[100:])).regressions[0].rows == 400
