"""PC's skeleton with this library's test and with causal-learn's KCI: accuracy and time, in one run."""

import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from absl import app

from ci_measures.cli.main import Parser, guarded
from ci_measures.integrations import causal_learn
from ci_measures.system.optional import require
from experiments import keep_flags

Problem = tuple[str, np.ndarray, np.ndarray]  # a name, the data, and the true adjacency matrix
_SACHS_BASELINE_ROWS = 853
_LINKS = (np.tanh, np.sin, np.abs, np.square, np.positive)


def simulated(seed: int, rows: int, nodes: int = 8) -> Problem:
    """A random graph of two edges a node on average, with non-linear effects and additive noise."""
    rng = np.random.default_rng(seed)
    edges = np.triu(rng.random((nodes, nodes)) < 2.5 / nodes, 1)
    data = rng.normal(size=(rows, nodes))
    for child in range(nodes):
        for parent in np.flatnonzero(edges[:, child]):
            effect = _LINKS[rng.integers(len(_LINKS))](1.5 * data[:, parent])
            data[:, child] += rng.choice([-1, 1]) * rng.uniform(0.7, 1.5) * effect / effect.std()
        data[:, child] = (data[:, child] - data[:, child].mean()) / data[:, child].std()
    return "simulated", data, edges


def sachs(folder: Path) -> Problem:
    frame = pd.read_csv(folder / "sachs.2005.continuous.txt", sep="\t", nrows=_SACHS_BASELINE_ROWS)
    edges = pd.DataFrame(False, frame.columns, frame.columns)
    for parent, child in re.findall(r"(\w+) --> (\w+)", (folder / "sachs.2005.ground.truth.graph.txt").read_text()):
        edges.loc[parent, child] = True
    return "sachs", frame.to_numpy(), edges.to_numpy()


def _scores(name: str, data: np.ndarray, edges: np.ndarray) -> Iterator[dict[str, object]]:
    pc = require("causallearn.search.ConstraintBased.PC", extra="causal").pc
    truth = np.triu(edges | edges.T)
    for test in (causal_learn.register(), "kci"):
        start = time.perf_counter()
        found = np.triu(pc(data, 0.05, test, show_progress=False).G.graph != 0)
        counts = {"correct": found & truth, "extra": found & ~truth, "missed": ~found & truth}
        yield {
            "data": name,
            "test": test,
            **{k: v.sum() for k, v in counts.items()},
            "seconds": time.perf_counter() - start,
        }


def run(arguments: Sequence[str]) -> None:
    parser = Parser("python -m experiments.discovery", __doc__)
    parser.add_argument("--sachs", type=Path, metavar="FOLDER", help="with the data and the reference graph")
    parser.add_argument("--graphs", type=int, default=5)
    parser.add_argument("--rows", type=int, default=1000)
    options = parser.parse_args(arguments)
    problems = [sachs(options.sachs)] if options.sachs else []
    problems += [simulated(seed, options.rows) for seed in range(options.graphs)]
    table = pd.DataFrame([row for problem in problems for row in _scores(*problem)]).groupby(["data", "test"]).sum()
    table["f1"] = 2 * table["correct"] / (2 * table["correct"] + table["extra"] + table["missed"])
    print(table.round(2).to_string())


if __name__ == "__main__":
    app.run(lambda argv: guarded(run, argv[1:]), flags_parser=keep_flags)
