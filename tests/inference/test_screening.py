import json

import numpy as np
import pandas as pd
import pytest
import scipy.stats

import ci_measures as cim
from ci_measures.cli.main import main
from ci_measures.inference import first_pass


@pytest.fixture
def frame(rng):
    a, b, c, d, noise = rng.normal(size=(5, 400))
    kind = np.where(c > 0, "high", "low")
    return pd.DataFrame({"=a$": a, "echo": a + b, "kind": kind, "idle": d, "label": a**2 + (c > 0) + noise})


def test_a_screen_is_one_corrected_test_for_each_column(frame):
    found = cim.screen("label", data=frame)
    assert set(found.selected) == {"=a$", "kind"} and found.trustworthy
    assert found.results["echo"] == cim.ci_test("label", "echo", ["=a$", "kind", "idle"], data=frame)
    table = found.to_frame()
    np.testing.assert_allclose(table.adjusted_pvalue, scipy.stats.false_discovery_control(table.pvalue))
    assert [label.get_text() for label in found.plot().axes[0].get_yticklabels()][2:] == list(table.column[2:])


def test_a_wide_screen_gives_the_full_test_to_every_column_that_may_be_a_discovery(rng):
    table = pd.DataFrame(rng.normal(size=(250, 15))).add_prefix("c").assign(kind=rng.choice(list("abc"), 250))
    table["label"] = 3 * np.cos(2 * table.c0) + 1.5 * table.c1 + (table.kind == "b") + rng.normal(size=250) / 2 > 1
    found = cim.screen("label", data=table)
    quick = [result for result in found.results.values() if first_pass.APPROXIMATION in result.approximations]
    assert {"c0", "c1"} <= set(found.selected) <= {"c0", "c1", "kind"}
    assert len(quick) >= 5 and min(result.pvalue for result in quick) > 0.1
    assert found.results["c1"] == cim.ci_test("label", "c1", table.columns.drop(["label", "c1"]), data=table)


def test_a_screen_takes_arrays_and_further_conditions(frame):
    assert cim.screen(frame.label, frame[["echo", "idle"]].to_numpy()).selected == ("columns[0]",)
    assert cim.screen("label", ["echo", "idle"], given="=a$", data=frame).selected == ()


def test_a_column_that_the_others_determine_is_named_as_untestable(frame):
    text = str(cim.screen("label", data=frame.assign(twice=2 * frame.idle)))
    assert text.count("not testable") == 2 and "Warning for twice: Degenerate" in text


def test_the_command_writes_a_table_and_a_plot(frame, tmp_path, capsys):
    file, table, plot = (str(tmp_path / name) for name in ("in.csv", "out.csv", "out.png"))
    frame.assign(id=[f"row {i}" for i in range(400)]).to_csv(file, index=False)
    assert main(["screen", file, "--target=label"]) == 1 and "id looks like" in capsys.readouterr().err
    assert main(["screen", file, "--target=label", f"--output={file}"]) == 1
    assert main(["screen", file, "--target=label", "--exclude=id", "--json", "--output", table, "--plot", plot]) == 0
    assert set(json.loads(capsys.readouterr().out)["selected"]) == {"=a$", "kind"}
    assert set(pd.read_csv(table).query("selected").column) == {"'=a$", "kind"}
    assert (tmp_path / "out.png").stat().st_size


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["label", "idle"]}, "named twice"),
        ({"columns": []}, "1 to 500 columns"),
        ({"correction": "fdr"}, "unknown correction"),
        ({"level": 5}, "between 0 and 1"),
    ],
)
def test_mistakes_are_named(frame, options, message):
    with pytest.raises(ValueError, match=message):
        cim.screen("label", data=frame, **options)


def test_a_column_of_numbers_may_be_screened_and_be_the_groups(rng):
    shop = rng.integers(20, size=400)
    x, z = 2 * rng.normal(size=20)[shop] + rng.normal(size=(2, 400))
    assert "z" not in cim.screen("x", ["z", "shop"], data={"x": x, "z": z, "shop": shop}, groups="shop").selected
