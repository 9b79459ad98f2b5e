"""Writes and reads a run's learning curves in `metrics.jsonl`, and writes them for TensorBoard on request."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path

from ci_measures.system.files import replacing
from ci_measures.system.optional import require

Curves = list[dict[str, float]]


def read(workdir: Path) -> Curves:
    """Return every complete line. A process that was killed may have left the last one unfinished."""
    path = workdir / "metrics.jsonl"
    try:
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} has a line that no run wrote: {error.doc!r}") from None


@contextlib.contextmanager
def writer(workdir: Path, kept: Curves, step: int, tensorboard: bool) -> Iterator[Callable[[dict[str, float]], None]]:
    """Yield a function that appends a line. The file first goes back to `kept`, the lines up to `step`."""
    path = workdir / "metrics.jsonl"
    with replacing(path) as scratch:
        scratch.write_text("".join(json.dumps(line) + "\n" for line in kept))
    with contextlib.ExitStack() as stack:
        file, board = stack.enter_context(path.open("a")), None
        if tensorboard:
            library = require("tensorboardX", extra="tensorboard")
            board = stack.enter_context(library.SummaryWriter(str(workdir / "tensorboard"), purge_step=step + 1))

        def write(line: dict[str, float]) -> None:
            print(json.dumps(line), file=file, flush=True)
            for name, value in line.items():
                if board is not None and name != "step":
                    board.add_scalar(name, value, line["step"])

        yield write
