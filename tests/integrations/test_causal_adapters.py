"""The test inside causal-learn and pgmpy."""

import pickle

import numpy as np
import pandas as pd
import pytest
from causallearn.search.ConstraintBased.FCI import fci
from causallearn.search.ConstraintBased.PC import pc
from causallearn.utils.cit import CIT
from pgmpy.base import DAG
from pgmpy.causal_discovery import PC, ExpertInLoop
from pgmpy.metrics import FisherC

import ci_measures as cim
from ci_measures.inference.table_tester import TableTester
from ci_measures.integrations.causal_learn import register, search_warnings
from ci_measures.integrations.pgmpy import IndependenceTest

pytestmark = pytest.mark.usefixtures("unchecked_shapes")

EDGES, STRICT = {(0, 1), (1, 2), (2, 3)}, 0.0005
_a, *_noise = np.random.default_rng(0).normal(size=(4, 500))
_b = _a**2 + 0.5 * _noise[0]
_c = np.tanh(_b - 1) + 0.4 * _noise[1]
CHAIN = np.column_stack([_a, _b, _c, np.sin(2 * _c) + 0.4 * _noise[2]])
FRAME = pd.DataFrame(CHAIN, columns=list("abcd"))


def test_answers_match_ci_test_in_any_order_and_reuse_regressions():
    tester, expected = TableTester(CHAIN), cim.ci_test(CHAIN[:, 0], CHAIN[:, 3], CHAIN[:, 1:3])
    assert tester.answer(3, 0, [2, 1])[:2] == (expected.pvalue, expected.effect_size)
    tester.answer(0, 2, [1]), tester.answer(0, 3, [1])
    assert tester.method.cache.residuals.cache_info().misses == 5
    with pytest.raises(ValueError, match="missing"):
        TableTester(CHAIN * np.nan)


@pytest.mark.parametrize(
    "settings",
    [{"groups": np.arange(200) // 4}, {"time": np.arange(200)[::-1]}, {"drop_missing": True}, {"method": "kci"}],
    ids=lambda settings: next(iter(settings)),
)
def test_both_adapters_take_the_settings_of_ci_test_and_pickle(settings):
    frame = FRAME[:200].copy()
    if "drop_missing" in settings:
        frame.loc[:20, "d"] = np.nan
    ours = pickle.loads(pickle.dumps(CIT(frame.to_numpy(), register(**settings))))
    theirs = pickle.loads(pickle.dumps(IndependenceTest(frame, **settings)))
    for x, z in (([0], 2), ([0], 3), ([0, 2], 3)):  # the first two regress the same column, on different rows
        expected = cim.ci_test(frame.columns[x], frame.columns[z], "b", data=frame, **settings).pvalue
        assert ours(z, x, [1]) == theirs.run_test(list(frame.columns[x]), frame.columns[z], ["b"])[1] == expected


def test_causal_learn_finds_the_chain_at_a_strict_level():
    name = register()
    search = pickle.loads(pickle.dumps(pc(CHAIN, STRICT, name, show_progress=False)))
    for graph in (search.G, fci(CHAIN, name, STRICT, show_progress=False)[0]):
        assert set(map(tuple, np.argwhere(np.triu(graph.graph)).tolist())) == EDGES


def test_pgmpy_finds_the_chain_at_a_strict_level_and_scores_graphs():
    test = IndependenceTest(FRAME.assign(unit=np.arange(500) // 2), groups="unit")
    search = PC(ci_test=test, significance_level=STRICT, n_jobs=2, show_progress=False).fit(FRAME)
    assert {tuple(sorted(map("abcd".index, edge))) for edge in search.skeleton_.edges} == EDGES
    score = FisherC(ci_test=test, show_progress=False)
    assert score(FRAME, DAG(["ab", "bc", "cd"])) > 0.01 > score(FRAME, DAG(["ac", "cb", "bd"]))
    expert = ExpertInLoop(ci_test=test, orientation_fn=lambda *pair, **_: tuple(sorted(pair)), show_progress=False)
    assert list(expert.fit(FRAME[["b", "c"]]).causal_graph_.edges) == [("b", "c")]
    assert test("b", "c", [], boolean=False) == (test.effect_size_, test.p_value_)


def test_a_floor_above_the_level_is_not_silent():
    with pytest.raises(ValueError, match="draws=2000"):
        IndependenceTest(FRAME, method="kci")("b", "c", significance_level=STRICT)
    assert not IndependenceTest(FRAME, method="kci", draws=2000)("b", "c", significance_level=STRICT)
    with pytest.warns(UserWarning, match="no p-value below 0.001"):
        pc(CHAIN[:, 1:3], STRICT, register(method="kci"), show_progress=False)


def test_a_search_keeps_the_warnings_of_the_default_test():
    walks = np.random.default_rng(0).normal(size=(200, 2)).cumsum(axis=0)
    test = IndependenceTest(pd.DataFrame(walks, columns=["u", "v"]))
    with pytest.warns(UserWarning, match="both series wander"):
        pc(walks, indep_test=register(), show_progress=False), test("v", "u")
    assert tuple(search_warnings()) == tuple(test.warnings) == cim.ci_test(*walks.T).warnings
    assert (search_warnings()[cim.ValidityWarning.WANDERING], test.warnings[cim.ValidityWarning.WANDERING]) == (
        ["X1 and X2"],
        ["u and v"],
    )


def test_a_cache_answers_only_the_test_that_wrote_it(tmp_path, monkeypatch):
    def pvalue(name, data=CHAIN, path=str(tmp_path / "cache.json")):
        test = CIT(data, name, cache_path=path)
        test.SAVE_CACHE_CYCLE_SECONDS = -1
        found = test(0, 3, [1])
        test.save_to_local_cache()
        return found

    edited = CHAIN.copy()
    edited[100:200, 3] = edited[100:200, 0]  # causal-learn's own check of the data does not see these rows
    names = register("one", seed=1), "fisherz", register("two", seed=2)
    cases = [*((name, CHAIN) for name in names), ("one", edited)]
    fresh = [pvalue(*case, path=None) for case in cases]
    assert len(set(fresh)) == 4 and [pvalue(*case) for case in cases] == fresh
    assert pvalue(register("one", seed=2)) == fresh[2]
    monkeypatch.delattr(TableTester, "answer")
    assert pvalue("two") == fresh[2]


def test_replacing_a_names_settings_warns():
    register("replaced", seed=1)
    with pytest.warns(UserWarning, match="give each a name"):
        register("replaced", seed=2)
