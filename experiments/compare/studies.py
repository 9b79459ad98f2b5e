"""The tasks of the comparison, and the settings that each method is tried with."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from ci_measures.training import Batch, Task, make_task

METHODS = ("none", "reweight", "group_dro", "logit_adjustment", "last_layer", "constraint")
_CELLS = {"ood_mean_cell": "mean cell accuracy", "ood_worst_cell": "worst cell accuracy"}
_DRO_ADJUSTMENTS = {"group_dro": {"regularizer.kwargs.adjustment": [0.0, 2.0]}}  # as its paper tunes it
# With many cells, the paper's step soon puts all the weight on a few rows.
_DRO_STEPS = {"group_dro": {"regularizer.kwargs.step_size": [0.0001, 0.01]}}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study:
    title: str
    config: str = ""  # a file in configs/, without its suffix
    changes: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # to that config, for every method
    data: str = ""  # a path in --data-dir
    figures: Mapping[str, str]  # those that the table shows, with their labels
    chosen_by: str  # a figure of the balanced validation set
    decays: tuple[float, ...]
    grids: Mapping[str, Mapping[str, list[Any]]] = dataclasses.field(default_factory=dict)  # further ones, by method
    seeds: int = 5
    tuning_seeds: int = 3  # the first seeds, on which every setting is run

    @property
    def has_classes(self) -> bool:
        return self.chosen_by != "mse"


def many_cells(seed: int) -> Task:
    """Ten classes and six groups. Half of the inputs show the class faintly, and half show the group clearly."""
    rng = np.random.default_rng(seed)
    of_class, of_group = rng.normal(size=(10, 32)), rng.normal(size=(6, 32))

    def draw(rows: int, agreement: float) -> Batch:
        y = rng.integers(len(of_class), size=rows)
        z = np.where(rng.random(rows) < agreement, y % len(of_group), rng.integers(len(of_group), size=rows))
        return Batch(np.hstack([0.5 * of_class[y], of_group[z]]) + rng.normal(size=(rows, 64)), y, z, y)

    return make_task(draw(5000, 0.85), scored={"ood_validation": draw(2000, 0), "ood": draw(6000, 0)}, seed=seed)


def _dsprites(law: str) -> Study:
    return Study(
        title=f"dSprites, {law}",
        config="dsprites",
        changes={"task.law": law},
        figures={"ood_mse": "OOD MSE"},
        chosen_by="mse",
        decays=(0.05, 0.5, 2),
        seeds=1,
    )


STUDIES = {
    "dominoes": Study(
        title="Dominoes",
        config="dominoes",
        data="fashion_mnist",
        figures=_CELLS,
        chosen_by="worst_cell",
        decays=(0.5, 2, 5, 15),
        grids=_DRO_ADJUSTMENTS,
    ),
    "edos": Study(
        title="EDOS",
        config="edos",
        data="edos",
        figures=_CELLS,
        chosen_by="worst_cell",
        decays=(0.5, 5, 15, 40),
        grids=_DRO_ADJUSTMENTS,
    ),
    "simulated": Study(
        title="Simulated, 10 classes × 6 groups",
        changes={"task.name": f"{__name__}:many_cells"},
        figures={"ood_accuracy": "OOD accuracy"},
        chosen_by="accuracy",
        decays=(0.5, 2, 5, 15),
        grids=_DRO_STEPS,
    ),
    "adult": Study(
        title="Adult",
        config="adult",
        data="adult/adult.data",
        figures={"test_accuracy": "accuracy", "test_gap": "gap in error rates"},
        chosen_by="accuracy",
        decays=(0.05, 0.5, 5),
        grids={"logit_adjustment": {"regularizer.kwargs.keep_prior": [True]}},  # the classes are not equally common
    ),
    "communities": Study(
        title="Communities",
        config="communities",
        data="communities/communities.data",
        figures={"test_mse": "MSE, standardised", "test_effect_size": "effect size"},
        chosen_by="mse",
        decays=(0.5, 5, 15),
        grids=_DRO_STEPS,
        seeds=15,
        tuning_seeds=5,
    ),
    "fashion": Study(
        title="Tinted Fashion-MNIST",
        config="fashion",
        data="fashion_mnist",
        figures={"ood_accuracy": "OOD accuracy"},
        chosen_by="accuracy",
        decays=(0.01, 0.1, 0.5),
        grids=_DRO_STEPS,
        tuning_seeds=1,
    ),
    "dsprites-linear": _dsprites("linear"),
    "dsprites-nonlinear": _dsprites("nonlinear"),
}
