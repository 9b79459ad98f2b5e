"""Dominoes and EDOS."""

import numpy as np
import pandas as pd
import pytest

from ci_measures.datasets import dominoes, edos
from ci_measures.datasets.fashion import Photographs
from ci_measures.runs import training_run


def cell_counts(batch):
    return np.bincount(2 * batch.target[:, 0] + batch.z[:, 0].astype(int)).tolist()


def test_dominoes_pair_the_right_photographs_and_use_none_twice(rng):
    labels = np.arange(60_000) % 10
    numbered = Photographs((labels + np.arange(60_000) / 1e6)[:, None, None], labels)
    sets = dominoes.sets(numbered, rng)
    assert cell_counts(sets["train"]) == [1900, 100, 100, 1900]
    assert cell_counts(sets["ood"]) == [1000] * 4
    assert sets["train"].inputs.mean() == pytest.approx(0, abs=1e-9)
    assert sets["train"].inputs.std() == pytest.approx(1)
    for batch in sets.values():
        np.testing.assert_array_equal(batch.inputs[:, 0, 0] > 0, batch.target[:, 0])
        np.testing.assert_array_equal(batch.inputs[:, 0, 1] > 0, batch.z[:, 0])
    for half in np.concatenate([batch.inputs for batch in sets.values()])[:, 0].T:
        assert len(np.unique(half)) == len(half)
    with pytest.raises(ValueError, match="needs 6,000 photographs"):
        dominoes.sets(Photographs(numbered.images[:500], labels[:500]), rng)


def test_edos_embeds_its_posts_once_for_every_seed(tmp_path, monkeypatch):
    cell = np.arange(12_000) % 4
    texts = [f"{row} {'Ladies' if cell[row] % 2 else 'ladybirds'}" for row in range(len(cell))]
    labels = np.where(cell > 1, "sexist", "not sexist")
    pd.DataFrame({"text": texts, "label_sexist": labels}).to_csv(tmp_path / edos.FILE)
    calls = []

    def embed(posts):
        calls.append(len(posts))
        rows = np.array([int(post.split()[0]) for post in posts])
        return np.column_stack([rows, cell[rows] // 2, cell[rows] % 2, 0 * rows]).astype(np.float32)

    monkeypatch.setattr(edos, "embed", embed)
    fields = {"name": "edos", "path": str(tmp_path), "data_dir": str(tmp_path / "cache")}
    first, second = (training_run.build_task(training_run.checked({"task": fields, "seed": seed})) for seed in (0, 1))
    sets = [first.fit_rows, *first.splits.values()]
    assert cell_counts(first.fit_rows) == [1250, 94, 94, 1250]
    assert calls == [len(np.unique(np.concatenate([batch.inputs[:, 0] for batch in sets])))]
    for batch in sets:
        np.testing.assert_array_equal(batch.inputs[:, 1:3] > 0, np.hstack([batch.target, batch.z]))
    assert not np.array_equal(first.fit_rows.inputs, second.fit_rows.inputs)
    (tmp_path / edos.FILE).write_text("text,label\na,b\n")
    with pytest.raises(ValueError, match="label_sexist"):
        edos.read(tmp_path)
