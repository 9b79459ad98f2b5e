"""Writing files atomically, and never over an input."""

import contextlib
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

PARTIAL_PREFIX = ".partial-"


def digest(path: str | os.PathLike[str]) -> str:
    """Return the SHA-256 of a file, or that of the digests of a folder's files."""
    if Path(path).is_dir():
        return hashlib.sha256("".join(map(digest, sorted(Path(path).iterdir()))).encode()).hexdigest()
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_local(path: Path) -> None:
    if re.match(r"[a-zA-Z][\w+.-]+:/", path.as_posix()):  # one letter is a drive
        raise ValueError(f"cannot write to {path.parts[0]}//: give a local path, such as that of a mounted bucket")


def check_not_read(output: Path, sources: Iterable[str | os.PathLike[str]]) -> None:
    """Refuse an output that is one of these files under any name, or lies in one of these folders."""
    places = [place for place in (output, *output.resolve().parents) if place.exists()]
    for source in filter(os.path.exists, sources):
        if any(place.samefile(source) for place in places):
            raise ValueError(f"writing {output} would overwrite {source}, which is an input; choose another name")


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path with the same suffix, which becomes `path` if the block succeeds.

    A link is followed, and a file that is replaced keeps its permissions.
    """
    path = Path(path)
    check_local(path)
    target = path.resolve()
    if not target.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {target.parent}")
    scratch = target.with_name(f"{PARTIAL_PREFIX}{os.getpid()}-{path.name}")
    try:
        if path.exists() and not path.is_file():  # a pipe or a device is written to, not replaced
            yield path
            return
        scratch.touch(0o600 if target.exists() else 0o666)  # a private file's contents are never open to others
        yield scratch
        if target.exists():
            shutil.copymode(target, scratch)
        scratch.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(scratch)):  # a full disk names no file
            error.filename = str(path)
        raise
    finally:
        if scratch.exists():
            scratch.unlink()


def write_json(path: str | os.PathLike[str], value: Any) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def read_json(path: str | os.PathLike[str]) -> Any:
    try:
        return json.loads(Path(path).read_text(encoding="utf-8"))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
