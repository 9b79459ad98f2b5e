"""What is run for each figure. Every protocol returns one tidy table."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from ml_collections import ConfigDict

from ci_measures.cli.sweeping import train_quietly
from ci_measures.runs.sweeps import sweep
from ci_measures.runs.sweeps.results import GAMMA
from ci_measures.runs.training_run import checked
from ci_measures.studies import level_and_power as study
from ci_measures.studies import sources
from ci_measures.system import overrides
from ci_measures.system.optional import require
from ci_measures.training import default_config
from experiments.figures import estimates, overview, published

_CONFIGS = Path(__file__).parents[2] / "configs"
_CARS_HELP = "see docs/guides/auditing.md"
_PAPER_BANDWIDTH_X, _PAPER_BANDWIDTH_Z = 0.07, 0.7
# The paper takes 115,200 steps at a rate of 1e-4. A CPU affords few, so they are large.
_SHORT_TRAINING = {"steps": 500, "optimizer.learning_rate": 3e-3}
_QUICK_TRAINING = {"steps": 100, "batch_size": 64, "task.eval_size": 512, "task.holdout": 1024}
_ON_POSITIONS = {
    **_SHORT_TRAINING,
    "steps": 3000,
    "task.name": "experiments.figures.positions:task",
    "model.name": "mlp",
}
_CIRCE_GAMMAS = {"linear": [100, 1000, 3000, 10_000], "nonlinear": [100, 300, 1000]}  # around the best published ones
_CIRCE_FORMS = ("constraint", "normalized_circe", "plain_circe")  # the figures tell them apart by protocol and γ
_LAWS, _SEEDS = ["linear", "nonlinear"], 3


class MissingData(Exception):
    """A figure needs files that are not there."""


@dataclasses.dataclass(frozen=True)
class Scale:
    quick: bool
    workdir: Path
    data_dir: Path
    workers: int
    seeds: int

    def pick(self, full: Any, quick: Any) -> Any:
        return quick if self.quick else full

    def _sweep(
        self, name: str, run: sweep.Run, config: ConfigDict, grids: Sequence[sweep.Grid], check: Any
    ) -> pd.DataFrame:
        table = sweep.execute(run, sweep.plan(config, grids, self.workdir / "runs" / name, check), workers=self.workers)
        return table.drop(columns="run")

    def train(self, name: str, config: ConfigDict, grids: Sequence[sweep.Grid]) -> pd.DataFrame:
        table = self._sweep(name, train_quietly, config, grids, checked)
        return table.replace({"regularizer.name": dict.fromkeys(_CIRCE_FORMS, "circe")})

    def study(self, name: str, quick: sweep.Grid) -> pd.DataFrame:
        """The sweep of `configs/NAME.py`, beside the published values. A quick one takes some fields from `quick`."""
        config, names = overrides.load_file(str(_CONFIGS / f"{name}.py"))
        config = overrides.updated(config, {"data_dir": str(self.data_dir)})
        grids = [{**grid, **self.pick({}, quick)} for grid in names["get_sweep"]()]
        table = self._sweep(name, study.run, config, grids, study.check)
        unswept = {field: config[field] for field in ("dependent", "repeats") if field not in table}
        return published.compared(name, table.assign(**unswept))


def _dsprites_seeds(scale: Scale) -> list[int]:
    return list(range(max(scale.pick(_SEEDS, 1), scale.seeds)))


def _dsprites(scale: Scale, grids: Sequence[sweep.Grid]) -> pd.DataFrame:
    return scale.train("dsprites", overrides.updated(default_config(), scale.pick({}, _QUICK_TRAINING)), grids)


def _paper_sweep(scale: Scale, changes: dict[str, Any]) -> tuple[ConfigDict, list[sweep.Grid]]:
    """The paper's config and its sweep, at the values of γ that have a published result."""
    config, names = overrides.load_file(str(_CONFIGS / "dsprites_paper.py"))
    grids: list[sweep.Grid] = [
        {**grid, "task.law": [law], GAMMA: list(curves[name]), "seed": _dsprites_seeds(scale)}
        for law, curves in published.DSPRITES.items()
        for grid in names["get_sweep"]()
        if (name := grid["regularizer.name"][0].removeprefix("plain_")) in curves
    ]
    return overrides.updated(config, changes | scale.pick({}, _QUICK_TRAINING)), grids


def _is_circe(grid: sweep.Grid) -> bool:
    return grid["regularizer.name"] == ["plain_circe"]


def _as_published(
    scale: Scale, name: str, config: ConfigDict, grids: list[sweep.Grid], narrowed: list[sweep.Grid]
) -> pd.DataFrame:
    """The `narrowed` grids take a tenth of the authors' bandwidth on Z, which is nearer their linear results."""
    narrowed = [{**grid, "regularizer.bandwidth_z": [_PAPER_BANDWIDTH_X]} for grid in narrowed]
    paper, narrow = (scale.train(name, config, sweeps) for sweeps in (grids, narrowed))
    return pd.concat([paper.assign(protocol="paper"), narrow.assign(protocol="narrow")], ignore_index=True)


def dsprites(scale: Scale) -> pd.DataFrame:
    config, grids = _paper_sweep(scale, _SHORT_TRAINING)
    grids = [{**grid, GAMMA: _CIRCE_GAMMAS[grid["task.law"][0]]} if _is_circe(grid) else grid for grid in grids]
    narrowed: list[sweep.Grid] = [
        {**grid, GAMMA: [1000]} for grid in filter(_is_circe, grids) if grid["task.law"] == ["linear"]
    ]
    paper = _as_published(scale, "dsprites-paper", config, grids, narrowed)
    seeds = _dsprites_seeds(scale)
    grid: sweep.Grid = {"task.law": _LAWS, "regularizer.name": ["circe"], GAMMA: [None, 10, 100, 1000], "seed": seeds}
    ours = _dsprites(scale, [grid]).assign(protocol="defaults")
    return published.compared_on_dsprites(pd.concat([paper, ours], ignore_index=True))


def positions(scale: Scale) -> pd.DataFrame:
    """Every published point, on a stand-in for dSprites that a CPU can train to the end."""
    config, grids = _paper_sweep(scale, _ON_POSITIONS)
    runs = _as_published(scale, "positions", config, grids, list(filter(_is_circe, grids)))
    return published.compared_on_dsprites(runs)


def bandwidths(scale: Scale) -> pd.DataFrame:
    grid: dict[str, list] = {
        "regularizer.name": ["plain_circe"],
        "regularizer.bandwidth_x": scale.pick([0.02, _PAPER_BANDWIDTH_X, 0.25], [_PAPER_BANDWIDTH_X, 0.25]),
        "regularizer.bandwidth_z": [_PAPER_BANDWIDTH_Z],
        GAMMA: scale.pick([10, 100, 1000, 10_000], [100, 1000]),
    }
    return _dsprites(scale, [grid])


def kernels(scale: Scale) -> pd.DataFrame:
    """The normalised penalty's combined kernels, against one fixed kernel on Z or on the features."""
    choices: list[dict[str, list]] = [
        {},
        {"regularizer.bandwidth_z": scale.pick([0.007, _PAPER_BANDWIDTH_Z, 7.0], [7.0])},
        {"regularizer.bandwidth_x": scale.pick([0.3, 1.0], [1.0])},
    ]
    return _dsprites(scale, [{"task.law": ["linear"], GAMMA: [100], **fixed} for fixed in choices])


def counterfactual(scale: Scale) -> pd.DataFrame:
    config, names = overrides.load_file(str(_CONFIGS / "counterfactual.py"))
    config = overrides.updated(config, scale.pick({}, {"steps": 200, "task.eval_size": 512}))
    grids = [{**grid, "seed": list(range(scale.seeds))} for grid in names["get_sweep"]()]
    return scale.train("counterfactual", config, grids)


def rat(scale: Scale) -> pd.DataFrame:
    require("ratinabox", extra="rat")
    return scale.study("rat", {"rows": [200, 300], "repeats": [2]})


def cars(scale: Scale) -> pd.DataFrame:
    if not all(sources.car_file(scale.data_dir, state).exists() for state in sources.STATES):
        raise MissingData(f"the files {{ca,il,mo,tx}}-per-zip.csv are not in {scale.data_dir}; {_CARS_HELP}")
    return scale.study("cars", {"repeats": [2]})


PROTOCOLS: dict[str, Callable[[Scale], pd.DataFrame]] = {
    "overview": lambda _: overview.overview(),
    "witnesses": lambda scale: estimates.witnesses(scale.pick(4000, 1000)),
    "dsprites": dsprites,
    "positions": positions,
    "bandwidths": bandwidths,
    "kernels": kernels,
    "counterfactual": counterfactual,
    "convergence": lambda scale: estimates.convergence(scale.pick(40, 6)),
    "circle": lambda scale: scale.study("circle", {"repeats": [10]}),
    "squared": lambda scale: scale.study("squared", {"extra_rows": [50, 400], "repeats": [4]}),
    "rat": rat,
    "cars": cars,
}
