"""Checks that a folder belongs to this training run, and stores what must stay the same when the run resumes."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import multihost_utils
from ml_collections import ConfigDict

from ci_measures.data.tasks import encoding
from ci_measures.penalties import CirceConstraint, storage
from ci_measures.records import run_folder

_CONSTRAINT_FILE = "constraint.npz"


def check_data(workdir: Path, record: dict[str, Any], data_name: str) -> None:
    """Refuse a folder that was trained on other data. Other units or labels show only in the encodings."""
    if not (workdir / "model.json").exists():
        return
    stored = run_folder.read(workdir / "model.json")
    same_encodings = all(encoding.agree(stored.get(key, ()), record.get(key, ())) for key in ("inputs", "targets"))
    if stored.get("data_sha256") != record.get("data_sha256") or not same_encodings:
        raise ValueError(f"{workdir} was trained on other contents of {data_name}; choose another --workdir")


class Folder(NamedTuple):
    """A run's folder, with the config and the description of the data that it must match."""

    path: Path
    config: ConfigDict
    record: dict[str, Any]  # for model.json
    data_name: str = "the task's data"

    def check(self) -> None:
        run_folder.check_owner(self.path, self.config)
        check_data(self.path, self.record, self.data_name)

    def constraint(self, fitted: CirceConstraint) -> CirceConstraint:
        """Return the stored fit, if any. The multipliers refer to its features, whose signs a new fit might flip."""
        path = self.path / _CONSTRAINT_FILE
        return CirceConstraint.load(path) if path.exists() else fitted

    @contextlib.contextmanager
    def claimed(self, regularizer: Any = None) -> Iterator[None]:
        """Lock the folder in process 0, on behalf of every process, and write the records that it lacks."""
        is_writer = jax.process_index() == 0
        multihost_utils.sync_global_devices("folder checked")
        with run_folder.claimed(self.path, self.config) if is_writer else contextlib.nullcontext():
            if is_writer and not (self.path / "model.json").exists():
                run_folder.write(self.path / "model.json", self.record)
            if is_writer and isinstance(regularizer, CirceConstraint) and not (self.path / _CONSTRAINT_FILE).exists():
                with contextlib.suppress(storage.Unsavable):  # another library's regressor is fitted again instead
                    regularizer.save(self.path / _CONSTRAINT_FILE)
            multihost_utils.sync_global_devices("folder claimed")
            yield
