"""Writes the tables, plots and logs of a run or a sweep. A command replaces only files that it wrote itself.

A ledger in the folder lists each output's digest and name. So a file that a user has added or edited is never mistaken
for an output.
"""

import contextlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from ci_measures.records import migrations
from ci_measures.system.files import digest, replacing

LEDGER = "outputs.sha256"  # not hidden, or copying the folder's files would leave it behind


def _entry(name: str, contents: Path) -> str:
    return f"{digest(contents)}  {name}\n"


def _entries(folder: Path) -> str:
    if (folder / LEDGER).exists():
        return (folder / LEDGER).read_text(encoding="utf-8")
    return "".join(_entry(name, folder / name) for name in migrations.unlisted_outputs(folder))


def begin(folder: Path) -> None:
    """Make the folder and its ledger, unless they exist."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / LEDGER).exists():
        entries = _entries(folder)
        if names := migrations.unlisted_outputs(folder):  # nothing shows whether a user has edited these
            copies = Path(tempfile.mkdtemp(prefix="before-upgrade-", dir=folder))
            for name in names:
                (copies / name).parent.mkdir(exist_ok=True)
                shutil.copy2(folder / name, copies / name)
        with replacing(folder / LEDGER) as scratch:
            scratch.write_text(entries, encoding="utf-8")


def check(folder: Path, names: Iterable[str]) -> None:
    """Refuse any existing file of these names whose present contents the ledger does not list."""
    for name in names:
        if (path := folder / name).exists() and _entry(name, path) not in _entries(folder):
            raise ValueError(
                f"{path} was not written by a sweep or run in this folder, or has been edited since, and would be "
                "overwritten; move it, or choose another --workdir"
            )


@contextlib.contextmanager
def writing(folder: Path, name: str) -> Iterator[Path]:
    """Yield a scratch path that then replaces the output. It is listed first, in case the process is killed."""
    check(folder, [name])
    (folder / name).parent.mkdir(exist_ok=True)
    with replacing(folder / name) as scratch:
        yield scratch
        with (folder / LEDGER).open("a", encoding="utf-8") as ledger:
            ledger.write(_entry(name, scratch))


def remove(folder: Path, name: str) -> None:
    check(folder, [name])
    (folder / name).unlink(missing_ok=True)
