"""Resuming a run that an earlier release began. The fields that its config.json lacks show which release that was."""

import contextlib
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ci_measures.data.tasks import copies, examples
from ci_measures.runs import configured_task, overrides, regularizer, run_folder
from ci_measures.system.files import read_json
from ci_measures.training import strength


def missing_fields(wanted: ConfigDict, workdir: Path) -> set[str]:
    """Return the fields of the config that are newer than the folder."""
    if not (workdir / "config.json").exists():
        return set()
    return dict(overrides.flatten(wanted)).keys() - dict(overrides.flatten(read_json(workdir / "config.json"))).keys()


def config(wanted: ConfigDict, workdir: Path) -> ConfigDict:
    """Return the config, with what its defaults stood for in the release that began the folder."""
    missing, section = missing_fields(wanted, workdir), wanted.task
    changes: dict[str, Any] = {}
    if "regularizer.tolerance" in missing and regularizer.variant(wanted.regularizer) == "constraint":
        # There was no constraint yet.
        changes |= {"regularizer.name": "normalized_circe", "regularizer.gamma": strength.CIRCE_GAMMA}
    if "task.weights" in missing and section.name in configured_task.FILE_TASKS and (workdir / "model.json").exists():
        record = run_folder.read(workdir / "model.json")
        changes |= {f"task.{field}": value for field, value in examples.as_released(section, record).items()}
        if "task.groups" in missing and section.name == "table":
            inputs = [known["name"] for known in record["inputs"]]
            if examples.index_columns(inputs):  # an index was an input like any other
                changes["task.inputs"] = inputs
            changes["task.types"] += [f"{name}:number" for name in examples.zero_padded(section)]  # 01 was 1
    return overrides.updated(wanted, changes)


def splitting(wanted: ConfigDict, workdir: Path) -> contextlib.AbstractContextManager[None]:
    """Return a context in which rows are split as they were when the run began."""
    return copies.ignored() if "task.weights" in missing_fields(wanted, workdir) else contextlib.nullcontext()
