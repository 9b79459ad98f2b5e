"""Locks a run's folder, checks that it belongs to a config, and reads and writes its JSON records."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
from ml_collections import ConfigDict

from ci_measures.records import outputs
from ci_measures.records.migrations import is_same_value, with_method_named
from ci_measures.system.files import PARTIAL_PREFIX, check_local, check_not_read, digest, read_json, write_json
from ci_measures.system.overrides import flatten, is_open

FORMAT_VERSION = 1
_LOCK = ".lock"
_RECORDS = (
    "config.json",
    "model.json",
    "summary.json",
    "metrics.jsonl",
    "constraint.npz",
    "checkpoints",
    outputs.LEDGER,
)


def read(path: Path) -> dict[str, Any]:
    """Return a JSON record, or refuse one of a newer format."""
    record = read_json(path)
    if record.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {record['format_version']}: upgrade ci-measures to open it")
    return record


def write(path: Path, record: dict[str, Any]) -> None:
    write_json(path, {"format_version": FORMAT_VERSION, **record})


def comparable(config: ConfigDict) -> dict[str, Any]:
    """Return a config's fields as they would be read back from its file."""
    return with_method_named(dict(flatten(json.loads(json.dumps(config.to_dict())))))


def stored_fields(workdir: Path, defaults: ConfigDict | None) -> dict[str, Any]:
    """Return the fields of a folder's config. One that is newer than the folder takes its value from `defaults`."""
    return comparable(defaults or ConfigDict()) | with_method_named(dict(flatten(read_json(workdir / "config.json"))))


def check_owner(workdir: Path, config: ConfigDict, defaults: ConfigDict | None = None) -> None:
    """Refuse a folder that holds anything other than a run of this config.

    A field that the stored config lacks counts as having its value in `defaults`. Without those, it is not compared.
    """
    check_local(workdir)
    if (workdir / "config.json").exists():
        stored, wanted = stored_fields(workdir, defaults), comparable(config)
        fields = stored.keys() | set(filter(is_open, wanted))
        if changed := [field for field in fields if not is_same_value(stored.get(field), wanted.get(field))]:
            field = min(changed)
            raise ValueError(
                f"{workdir} belongs to another config ({field} is {stored.get(field)!r} there and "
                f"{wanted.get(field)!r} here); choose another --workdir"
            )
    elif workdir.exists() and any(not p.name.startswith((_LOCK, PARTIAL_PREFIX)) for p in workdir.iterdir()):
        raise ValueError(f"{workdir} is not empty and is not a run folder; choose another --workdir")


def data_files(config: Any) -> list[str]:
    """Return the files that a config's task reads. A study's config may have no task."""
    task = config.get("task", {})
    return list(filter(None, [task.get("path"), *task.get("ood", ())])) if hasattr(task, "get") else []


def check_spared(workdir: Path, output: Path) -> None:
    """Refuse an output that is one of a run's own records, its data or its code."""
    record, names = read(workdir / "model.json"), data_files(read_json(workdir / "config.json"))
    names += record.get("code", ())
    # The run may have begun in another directory, which its paths are relative to.
    sources = [folder / name for folder in (Path(), *workdir.resolve().parents) for name in names]
    check_not_read(output, [*sources, *(workdir / name for name in _RECORDS)])
    if output.is_file() and digest(output) in record.get("input_sha256", {}).values():
        raise ValueError(f"writing {output} would overwrite the data of {workdir}; choose another name")


def code_warnings(workdir: Path) -> list[str]:
    """Return a warning for each file of the user's code that has changed since the run began."""
    code = read(workdir / "model.json").get("code", {}) if (workdir / "model.json").exists() else {}
    return [
        f"{path} has changed since this run began, so its results come from the earlier code, in whole or in part. "
        "To see the change, choose another --workdir."
        for path, was in code.items()
        if Path(path).exists() and digest(path) != was
    ]


@contextlib.contextmanager
def claimed(workdir: Path, config: ConfigDict) -> Iterator[None]:
    """Lock the folder for this config, and store the config. The system frees the lock if the process is killed."""
    check_owner(workdir, config)
    workdir.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(workdir / _LOCK).acquire(timeout=0)
    except filelock.Timeout:
        raise ValueError(f"{workdir} is in use by another process") from None
    with lock:
        check_owner(workdir, config)  # another process may have claimed it in between
        for leftover in workdir.glob(f"{PARTIAL_PREFIX}*"):
            leftover.unlink()
        if not (workdir / "config.json").exists():  # an older one is kept: the migrations read which fields it lacks
            write_json(workdir / "config.json", config.to_dict())
        outputs.begin(workdir)
        yield
