"""Verdicts against a margin: of `ci_test`, of held-out predictions, and of the trainer."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from flax import nnx

import ci_measures as cim
from ci_measures.cli.main import main
from ci_measures.data.tables.columns import Column
from ci_measures.inference.held_out import judge
from ci_measures.inference.subgroups import Search
from ci_measures.runs import training_run
from ci_measures.training import Trained
from ci_measures.training.scoring import report
from ci_measures.training.scoring.dependence import held_out_test
from experiments import margins


def classified(rng, rows, shares=(0.5, 0.5), positives=0.5, gaps=(0.0, 0.0)):
    """Decisions, groups and classes. `gaps` lower each group's true positive rate."""
    group, label = rng.choice(len(shares), rows, p=shares), rng.random(rows) < positives
    return rng.random(rows) < np.where(label, 0.7 - np.array(gaps)[group], 0.1), group, label


def ranges(result):
    found = re.findall(r"(\w+) from (-?[\d.]+) to (-?[\d.]+)", result.reason)
    return {name: (float(low), float(high)) for name, low, high in found}


def test_the_verdict_follows_the_margin(rng):
    arguments = margins.normal(rng, 3000, 0.25)
    beyond, within = cim.ci_test(**arguments), cim.ci_test(**arguments, margin=0.4)
    assert (beyond.verdict, beyond.margin, within.verdict, within.rows_needed) == ("beyond", 0.1, "within", None)
    assert "Within the margin of 0.4" in str(within) and json.loads(beyond.to_json())["verdict"] == "beyond"
    assert cim.ci_test(**arguments, margin=beyond.effect_size).verdict == "inconclusive"


@pytest.mark.parametrize("margin", [0, -0.1, 10, np.nan, "0.1", None])
def test_a_bad_margin_is_refused(margin, rng):
    with pytest.raises(ValueError, match="margin must be"):
        cim.ci_test(**margins.normal(rng, 50, 0), margin=margin)


@pytest.mark.parametrize("law", [margins.normal, margins.rare_cell])
def test_the_rows_asked_for_settle_it(law, rng):
    first = cim.ci_test(**law(rng, 600 if law is margins.rare_cell else 150, 0))
    assert first.verdict == "inconclusive" and f"About {first.rows_needed:,} rows" in first.conclusion()
    assert cim.ci_test(**law(rng, first.rows_needed, 0)).verdict == "within"


@pytest.mark.parametrize("law", [margins.rare_cell, margins.decisions_in_units, margins.decisions_in_time])
def test_a_gap_that_equals_the_margin_is_seldom_decided(law, rng):
    assert sum(cim.ci_test(**law(rng, 1500, 0.1)).verdict != "inconclusive" for _ in range(25)) <= 3


def test_copies_of_a_unit_do_not_narrow_a_gap(rng):
    decision, group, label = classified(rng, 400)
    once = cim.ci_test(decision, group, label)
    copied = cim.ci_test(*(np.repeat(v, 20) for v in (decision, group, label)), groups=np.arange(8000) // 20)
    assert copied.verdict == "inconclusive" and copied.cells[0].bound == pytest.approx(once.cells[0].bound, rel=0.1)


def test_an_untrustworthy_pvalue_is_inconclusive(rng):
    result = cim.ci_test(**margins.normal(rng, 400, 1.0), method="circe")
    assert result.effect_interval[0] > 0.1 and not result.trustworthy and result.verdict == "inconclusive"


def test_a_linear_test_cannot_find_a_dependence_negligible(rng):
    y, a, b = rng.normal(size=(3, 1500))
    result = cim.ci_test(y + a * b, y + b, y, method="gcm", margin=0.2)
    assert result.effect_interval[1] < 0.2 and result.verdict == "inconclusive"


@pytest.mark.parametrize("with_numbers", [False, True])
def test_a_small_cell_cannot_hide(with_numbers, rng):
    decision, group, label = classified(rng, 10_000, (0.9, 0.1), 0.1, (0, 0.35))
    given = {"label": label, **({"age": rng.normal(size=10_000)} if with_numbers else {})}
    result = cim.ci_test(decision, group, pd.DataFrame(given))
    cell, rates = result.cells[0], [decision[label & (group == g)].mean() for g in (0, 1)]
    assert result.effect_size < 0.1 and result.verdict == "beyond"
    assert (cell.group, cell.given, cell.rows) == ("1", "label=True", (label & (group == 1)).sum())
    assert cell.gap == pytest.approx(rates[1] - rates[0], abs=0.02 if with_numbers else 1e-9)


def test_a_small_group_cannot_hide_its_spread(rng):
    few = np.arange(10_000) < 100
    result = cim.ci_test(rng.normal(size=10_000) * np.where(few, 6, 1), few, margin=0.15)
    assert result.effect_size < 0.15 and result.verdict == "beyond" and result.cells[0].rows == 100


def test_the_margin_is_on_the_gap_between_any_two_groups(rng):
    decision, group, _ = classified(rng, 20_000, [0.25] * 4, 1, (-0.08, 0, 0, 0.08))
    result = cim.ci_test(decision, group.astype(str))
    assert result.verdict == "beyond" and {result.cells[0].group, result.cells[0].against} == {"0", "3"}
    rare = cim.ci_test(rng.random(20_000) < 0.05 * (group > 1), group > 1)
    assert rare.effect_interval[0] > 0.1 and rare.verdict == "within"


def test_a_dependence_on_two_columns_together_is_beyond(rng):
    first, second = rng.random((2, 4000)) < 0.5
    decision = rng.random(4000) < 0.3 + 0.4 * (first ^ second)
    result = cim.ci_test(decision, np.column_stack([first, second]))
    assert result.cells[0].bound < 0.1 and result.verdict == "beyond"


@pytest.mark.parametrize("criterion", ["equalized_odds", "equal_opportunity"])
@pytest.mark.parametrize("positives", [0, 3])
def test_an_empty_or_tiny_cell_is_named(criterion, positives, rng):
    decision, group, label = classified(rng, 6000)
    group[np.flatnonzero(~label)[:1000]], group[np.flatnonzero(label)[:positives]] = 7, 7
    result = judge(decision, group, label, z_labels=True, criterion=criterion)
    assert result.verdict == "inconclusive" and f"z=7 with y=True ({positives or 'no'} rows)" in result.reason


def test_each_criterion_looks_at_its_own_rows(rng):
    group = rng.random(6000) < 0.5
    label = rng.random(6000) < np.where(group, 0.7, 0.3)
    fair, unfair = (rng.random(6000) < np.where(label, 0.8, 0.1 + extra * group) for extra in (0, 0.3))
    named = np.where(label, "yes", "no")
    assert judge(fair, group, named).verdict == "within" and judge(unfair, group, named).verdict == "beyond"
    assert judge(unfair, group, named, criterion="equal_opportunity").verdict == "within"
    assert judge(fair, group, named, criterion="demographic_parity").verdict == "beyond"


def test_probabilities_count_although_the_decisions_are_fair(rng):
    decision, group, label = classified(rng, 4000)
    probability = 0.5 + np.where(decision, 0.2, -0.3) + 0.1 * (rng.random(4000) + group)
    assert judge(decision, group, label).verdict == "within"
    assert judge(decision, group, label, probabilities=probability).verdict == "beyond"


def test_weights_choose_the_population(rng):
    z, noise = rng.normal(size=(2, 4000))
    is_affected = np.arange(4000) % 10 == 0
    x, weights = noise + 0.5 * z * is_affected, np.where(is_affected, 100, 1)
    assert judge(x, z).verdict == "within" and judge(x, z, weights=weights).verdict == "beyond"
    cell = judge(x > 0, z > 0, weights=weights, time=rng.permutation(4000)).cells[0]
    rates = [np.average(x[rows] > 0, weights=weights[rows]) for rows in (z > 0, z <= 0)]
    assert abs(cell.gap) == pytest.approx(rates[0] - rates[1])


def test_too_little_is_inconclusive_and_raises_nothing(rng):
    decision, group, label = classified(rng, 500)
    unlabelled = judge(decision, np.where(np.arange(500) < 12, group, np.nan), label, z_labels=True)
    assert (unlabelled.rows, unlabelled.dropped_rows) == (12, 488) and "too few rows" in unlabelled.reason
    few_groups = judge(decision, group, label, groups=np.arange(500) % 4, margin=0.9)
    assert "needs 10 groups" in few_groups.reason
    one_group = judge(decision, np.zeros(500), label, z_labels=True, margin=0.9)
    assert {result.verdict for result in (unlabelled, few_groups, one_group)} == {"inconclusive"}
    assert judge(label, group, label).verdict == "within"  # a perfect classifier has no gaps


def test_the_command_takes_a_margin(rng, tmp_path, capsys):
    y, a, b = rng.normal(size=(3, 1200))
    firm = np.repeat(["fair", "unfair"], 600)
    pd.DataFrame({"x": y + a, "z": b + a * (firm == "unfair"), "y": y, "firm": firm}).to_csv(tmp_path / "t.csv")
    assert main(["test", str(tmp_path / "t.csv"), "--x=x", "--z=z", "--given=y", "--by=firm", "--margin=0.2"]) == 0
    printed = capsys.readouterr().out
    assert "  fair: Within the margin of 0.2" in printed and "unfair: Beyond the margin of 0.2" in printed


class FirstInput(nnx.Module):
    def __call__(self, inputs):
        return inputs[:, :1] * np.array([[-1, 1]], np.float32)


def test_the_trainer_judges_every_set_and_ends_with_the_worst(rng, tmp_path):
    for name, rows, shortcut in (("table", 8000, 0), ("ood", 1500, 2)):
        label, sex = rng.random((2, rows)) < 0.5
        table = pd.DataFrame({"cue": 3 * label + shortcut * sex + rng.normal(size=rows), "label": label})
        table["sex"] = np.where(np.arange(rows) % 5, np.where(sex, "f", "m"), None)
        table.assign(weight=1 + 3 * label).to_csv(tmp_path / f"{name}.csv", index=False)
    roles = {"target": "label", "protected": "sex", "weights": "weight", "validation_fraction": 0.01}
    files = {"name": "table", "path": str(tmp_path / "table.csv"), "ood": str(tmp_path / "ood.csv")}
    task = training_run.build_task(training_run.checked({"task": roles | files}))
    run = {"penalty": "circe", "method": "CIRCE", "gamma": None, "gamma_unit": None, "tolerance": 0.02, "steps": 0}
    run |= {"parts": {}, "criterion": "equalized_odds"}
    trained = Trained(FirstInput(), [], task, run, 0)
    summary, ood = json.loads(json.dumps(trained.evaluate(), allow_nan=False)), trained.predictions()["ood"]
    assert summary["verdicts"] == {"validation": "inconclusive", "test": "within", "ood": "beyond"}
    assert report.describe(summary).splitlines()[-1].startswith("Beyond the margin of 0.12 on the ood rows: sex=")
    assert summary["sets"]["ood"]["labelled_rows"] == 1200 and summary["sets"]["validation"]["verdict"]["rows_needed"]
    is_right = ood["label"] == ood["predicted label"]
    assert summary["ood_accuracy"] == pytest.approx(np.average(is_right, weights=1 + 3 * ood["label"].astype(int)))
    assert summary["ood_mean_group_accuracy"] == pytest.approx(is_right.groupby([ood.sex, ood.label]).mean().mean())


@pytest.mark.parametrize("has_classes", [True, False])
def test_a_part_of_y_with_no_known_z_is_never_within(rng, has_classes):
    y, noise = rng.normal(size=(2, 6000))
    y, z = (y > 0) * 1.0 if has_classes else y, rng.integers(2, size=6000)
    at_random, by_y = (
        judge(y + noise, np.where(is_known, z, np.nan), y, z_labels=True, y_labels=has_classes, margin=0.2)
        for is_known in (rng.random(6000) < 0.5, y > 0)
    )
    assert (at_random.verdict, by_y.verdict) == ("within", "inconclusive")
    assert "Z is missing on every row with y=" in by_y.reason


def test_empty_cells_beside_a_large_effect_ask_for_a_finite_number_of_rows(rng):
    job, city, group = rng.integers(40, size=500), rng.integers(5, size=500), rng.random(500) < 0.5
    given = pd.DataFrame({"job": job, "city": city}, dtype="category")
    result = cim.ci_test(rng.normal(size=500) + 0.4 * group, group, given)
    assert any(not cell.rows for cell in result.cells) and result.effect_size > 0.1
    assert result.verdict == "inconclusive" and result.rows_needed > 500


def test_a_gap_at_the_end_of_a_number_is_not_within(rng):
    (y, noise), group = rng.normal(size=(2, 5000)), rng.random(5000) < 0.5
    result = cim.ci_test((0.3 * y + noise > 0) & ~(group & (y > 1.75)), group, y)
    assert result.verdict == "inconclusive" and ranges(result)["given"] == pytest.approx((1.75, y.max()), abs=0.1)


def test_a_gap_in_a_corner_of_three_numbers_is_named(rng):
    y, group = pd.DataFrame(rng.normal(size=(20_000, 4)), columns=list("abcd")), rng.random(20_000) < 0.4
    is_refused = group & (y.a > 0.84) & (y.b < -0.84) & (y.c > 0.39)
    result = cim.ci_test((rng.random(20_000) < 0.7) & ~is_refused, group, y)
    found = ranges(result)
    assert result.verdict == "inconclusive" and set(found) == set("abc")
    assert [found["a"][0], found["b"][1], found["c"][0]] == pytest.approx([0.84, -0.84, 0.39], abs=0.15)


def test_a_small_gap_on_many_rows_does_not_hide_a_large_one_on_few(rng):
    (a, b), group = rng.normal(size=(2, 60_000)), rng.random(60_000) < 0.5
    rate = 0.6 + group * (0.08 * np.sign(a) * (b < 2.05) - 0.4 * (b >= 2.05))
    result = cim.ci_test(rng.random(60_000) < rate, group, pd.DataFrame({"a": a, "b": b}))
    assert result.verdict == "inconclusive" and ranges(result)["b"][0] == pytest.approx(2.05, abs=0.1)


@pytest.mark.parametrize("name", ["weekday of date=Sunday", "date from 2023-0", "amount=500", "of a and b from 0 to"])
def test_a_gap_is_found_and_named_in_any_kind_of_column(name, rng):
    date = pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(365, size=8000), "D")
    amount, (a, b) = np.where(rng.random(8000) < 0.04, 500, rng.lognormal(6, 1, 8000)), rng.normal(size=(2, 8000))
    subgroups = {"wee": date.day_of_week == 6, "dat": date.month == 3, "amo": amount == 500, "of ": b > 1.5}
    group, y = rng.random(8000) < 0.4, pd.DataFrame({"date": date, "amount": amount, "a": a, "b": a + b / 20})
    result = cim.ci_test(rng.random(8000) < 0.3 + 0.4 * group * subgroups[name[:3]], group, y)
    assert result.verdict == "inconclusive" and name in result.reason


@pytest.mark.parametrize("zeros", [0, 0.2])
def test_a_gap_among_the_smallest_amounts_is_not_within(zeros, rng):
    (score, noise), group = rng.normal(size=(2, 8000)), rng.random(8000) < 0.4
    amount = (rng.random(8000) >= zeros) * np.exp(2 * score + 0.3 * noise - 0.8 * group * (score < -1.3))
    assert cim.ci_test(amount, group, score).verdict != "within"


def test_a_gap_in_amounts_does_not_depend_on_the_order_of_the_rows(rng):
    grade, group = rng.integers(12, size=8000), rng.random(8000) < 0.5
    pay = grade + 0.4 * group + rng.normal(size=8000)
    for rows in (np.arange(8000), np.argsort(group)):
        result = cim.ci_test(pay[rows], group[rows], grade[rows])
        assert abs(result.cells[0].gap) == pytest.approx(0.158, abs=0.03)  # 2 Φ(0.2) − 1


def test_a_gap_in_the_share_of_zeros_is_measured_in_full(rng):
    (y, noise), group = rng.normal(size=(2, 10_000)), rng.random(10_000) < 0.5
    amount = (rng.random(10_000) < 0.1 + 0.4 * group) * np.exp(y / 2 + noise / 2)
    assert abs(cim.ci_test(amount, group, y).cells[0].gap) == pytest.approx(0.4, abs=0.025)


def test_a_scan_of_noise_seldom_finds_a_subgroup(rng):
    def is_found():
        events, group = (values - values.mean() for values in (rng.random((2, 3000, 1)) < 0.4))
        y = [Column(name, rng.normal(size=3000)) for name in "abc"]
        return any(Search(events, np.hstack([group, -group]), 1.0).subgroups(y, 0.1))

    assert sum(is_found() for _ in range(100)) <= 18


@pytest.mark.parametrize("gap, verdict", [(0.0, "within"), (0.2, "inconclusive")])
def test_a_gap_cannot_hide_by_changing_its_sign_along_a_number(gap, verdict, rng):
    y, group = rng.normal(size=(10_000, 2)), rng.random(10_000) < 0.1
    decision = rng.random(10_000) < 0.5 + gap * group * np.sign(y[:, 1])
    result = cim.ci_test(decision, group, pd.DataFrame(y, columns=["age", "income"]))
    assert result.verdict == verdict and ("income from" in result.reason) == bool(gap)


def test_rare_amounts_that_never_coincide_are_not_within(rng):
    x, z = np.zeros((2, 500))
    x[:4], z[4:14] = rng.uniform(80, 120, 4), rng.uniform(80, 120, 10)
    result = cim.ci_test(*rng.permutation(np.column_stack([x, z])).T, rng.normal(size=500))
    assert result.verdict == "inconclusive" and result.effect_interval[1] > 0.2


@pytest.mark.parametrize("gap, verdict", [(0.0, "within"), (0.2, "inconclusive")])
@pytest.mark.parametrize("with_numbers", [False, True])
def test_a_gap_cannot_hide_in_an_intersection_of_groups(gap, verdict, with_numbers, rng):
    z = pd.DataFrame({"sex": rng.choice(["f", "m"], 10_000), "race": rng.choice(["p", "q"], 10_000, p=[0.93, 0.07])})
    decision = rng.random(10_000) < 0.4 + gap * (z.race == "q") * np.where(z.sex == "f", 0.5, -0.5)
    result = cim.ci_test(decision, z, rng.normal(size=10_000) if with_numbers else None)
    assert result.verdict == verdict and ("race=q" in result.reason) == bool(gap)


def test_the_trainer_names_classes_as_the_file_does(rng, tmp_path):
    table = pd.DataFrame({"cue": rng.normal(size=2000), "y": 5 * rng.integers(2, size=2000)})
    table = table.assign(sex=rng.choice(["f", "m"], 2000), site=rng.choice(["north", "south"], 2000))
    table.to_csv(tmp_path / "table.csv", index=False)
    roles = {"target": "y", "protected": "sex", "given": ("y", "site"), "path": str(tmp_path / "table.csv")}
    task = training_run.build_task(training_run.checked({"task": roles | {"name": "table"}}))
    result = held_out_test(task, "test", task.splits["test"].inputs[:, :1], 0.1, "equalized_odds", 0)
    assert {cell.given for cell in result.cells} == {f"y={y}, site={s}" for y in (0, 5) for s in ("north", "south")}


def test_a_gap_at_one_code_of_a_number_is_not_within(rng):
    branch, group = rng.integers(30, size=4000), rng.random(4000) < 0.5
    result = cim.ci_test(rng.random(4000) < 0.7 - 0.5 * group * (branch == 13), group, pd.Series(branch, name="branch"))
    assert result.verdict == "inconclusive" and "branch=13" in result.reason


def test_a_gap_at_a_few_of_many_integer_codes_is_not_within(rng):
    reviewer, is_member = rng.integers(80, size=5000), rng.random(5000) < 0.4
    is_accepted = (rng.random(5000) < 0.7) & ~(is_member & np.isin(reviewer, [7, 33, 45]))
    assert cim.ci_test(is_accepted, np.where(is_member, "in", "out"), reviewer).verdict != "within"
