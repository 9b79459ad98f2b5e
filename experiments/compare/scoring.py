"""One run of the comparison. It keeps its figures alone, since verdicts and plots would cost more than the training."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from ml_collections import ConfigDict

import ci_measures as cim
from ci_measures.cli.training import set_up_process
from ci_measures.penalties.cells import Cells
from ci_measures.records import run_folder
from ci_measures.runs import training_run
from ci_measures.system import plugins
from ci_measures.training import Batch, Task

_VALIDATION_SHARE = 0.25  # of an OOD set, where the task has no validation set of that law


@functools.lru_cache(maxsize=1)
def _task(fields: str) -> Task:
    return training_run.build_task(training_run.checked(json.loads(fields)))


def scored_sets(task: Task) -> dict[str, tuple[Batch, np.ndarray | None]]:
    """Return the reported sets, and a validation set in which Z says nothing of Y, each with its rows' weights."""
    sets: dict[str, tuple[Batch, np.ndarray | None]] = {name: (rows, None) for name, rows in task.splits.items()}
    validation, _ = sets.pop("validation")
    if "ood_validation" in sets:
        sets["balanced"] = sets.pop("ood_validation")
    elif "ood" in sets:
        ood, cut = task.splits["ood"], int(_VALIDATION_SHARE * len(task.splits["ood"].target))
        sets |= {"balanced": (ood.take(slice(cut)), None), "ood": (ood.take(slice(cut, None)), None)}
    else:
        cells = Cells.fit(validation.z, validation.y, task.z_labels, task.y_labels)
        sets["balanced"] = validation, cells.ratios[cells(validation.z, validation.y)]
    return sets


def figures(task: Task, rows: Batch, weights: np.ndarray | None, prediction: np.ndarray) -> dict[str, float]:
    """Return the MSE or the accuracy, and where Z is a label, the accuracies of the (class, group) cells."""
    if not task.classes:
        return {"mse": np.average(((prediction - rows.target) ** 2).mean(axis=1), weights=weights)}
    right = prediction.argmax(axis=1) == rows.target[:, 0]
    found = {"accuracy": np.average(right, weights=weights)}
    if np.all(task.z_labels):
        cells = pd.Series(right).groupby([rows.target[:, 0], *rows.z.T]).mean()
        gaps = cells.groupby(level=0).max() - cells.groupby(level=0).min()
        found |= {"mean_cell": cells.mean(), "worst_cell": cells.min(), "gap": gaps.max()}
    return found


def train_and_score(wanted: Sequence[str], config: ConfigDict, workdir: Path) -> None:
    set_up_process()  # this may be a worker
    task = _task(json.dumps({"seed": config.seed, "task": config.task.to_dict()}))
    trained = training_run.train_from(config, task)
    summary: dict[str, float] = {}
    for name, (rows, weights) in scored_sets(task).items():
        prediction = trained.predict(rows.inputs)
        summary |= {f"{name}_{key}": float(value) for key, value in figures(task, rows, weights, prediction).items()}
        if f"{name}_effect_size" in wanted:
            summary[f"{name}_effect_size"] = cim.ci_test(prediction, rows.z, given=rows.y).effect_size
    with run_folder.claimed(workdir, config):
        code = plugins.digests(filter(plugins.is_reference, [config.regularizer.name]))
        run_folder.write(workdir / "model.json", {"code": code})
        run_folder.write(workdir / "summary.json", {"method": trained.run["method"], **summary})
