"""Starts a run from the weights of a finished one."""

from pathlib import Path
from typing import Any

from flax import nnx

from ci_measures.records import run_folder
from ci_measures.system.files import read_json
from ci_measures.training import checkpoints


def _meaning(record: dict[str, Any]) -> Any:
    """Return what each of a model's inputs and outputs stands for. Their scales may differ, as in any fine-tuning."""
    columns = [
        (known.get("name"), known.get("levels")) for key in ("inputs", "targets") for known in record.get(key, ())
    ]
    return record["input_shape"], record["outputs"], columns


def load(model: nnx.Module, source: Path, record: dict[str, Any]) -> None:
    """Give `model` the last weights and batch statistics of the run in `source`. `record` is the new task's."""
    if not (source / "summary.json").exists():
        raise ValueError(f"init_from must be the folder of a finished run, but {source} has no summary.json")
    if _meaning(run_folder.read(source / "model.json")) != _meaning(record):
        raise ValueError(f"init_from: {source} was trained on other columns, levels or shapes, or in another order")
    stored = checkpoints.final_model(source, read_json(source / "config.json")["steps"], model)
    nnx.update(model, nnx.state(stored, nnx.Not(nnx.RngState)))


def warnings(source: Path, task_name: str, path: str, seed: int) -> list[str]:
    """Return a warning if `source` split the same data with another seed, and so trained on this run's test rows."""
    if not (source / "config.json").exists():
        return []
    stored = read_json(source / "config.json")
    is_same_data = (stored["task"]["name"], stored["task"]["path"]) == (task_name, path)
    if not is_same_data or stored["seed"] == seed:
        return []
    return [
        f"{source} had the seed {stored['seed']}, and so another split: its weights may have been trained on rows that "
        "are scored here. Give both runs the same seed."
    ]
