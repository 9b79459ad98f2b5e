"""`Trained`, the result of `train`, which predicts and scores."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from flax import nnx

from ci_measures.data.tasks import frames
from ci_measures.data.tasks.task import Task
from ci_measures.datasets.batch import Rows
from ci_measures.inference.result import MARGIN
from ci_measures.inference.verdict import check_margin
from ci_measures.training import models
from ci_measures.training.metrics import Curves
from ci_measures.training.scoring import evaluation, report, warnings


@dataclasses.dataclass(frozen=True)
class Trained:
    """A trained model, with its task, its settings and its learning curves.

    Attributes:
      model: with dropout off and batch statistics frozen.
      curves: the lines of `metrics.jsonl`.
      task: what it was trained on.
      run: the summary's `method`, `gamma`, `gamma_unit`, `tolerance`, `criterion`, `steps` and `parts`.
      seed: of the batches, and of the held-out test.
    """

    model: nnx.Module = dataclasses.field(repr=False)
    curves: Curves = dataclasses.field(repr=False)
    task: Task = dataclasses.field(repr=False)
    run: dict[str, Any]
    seed: int

    def predict(self, inputs: Any) -> np.ndarray:
        """Return the predictions as a matrix; for classes, logits.

        Args:
          inputs: any number of examples.
        """
        inputs = np.asarray(inputs)
        inputs = inputs[:, None] if inputs.ndim == 1 else inputs
        if inputs.shape[1:] != self.task.input_shape or not len(inputs):
            raise ValueError(f"inputs has shape {inputs.shape}, but the model takes rows of {self.task.input_shape}")
        return models.predictor(self.model)(inputs)

    @functools.cached_property
    def _set_predictions(self) -> dict[str, np.ndarray]:
        predict = models.predictor(self.model)
        return {name: predict(batch.inputs) for name, batch in self.task.splits.items()}

    def predictions(self) -> dict[str, pd.DataFrame]:
        """Return each scored set's positions, Z, targets and predictions, and the training set's if it is in memory."""
        task, tables = self.task, {}
        if "train" in task.origins and isinstance(task.source, Rows):
            seen = task.source.rows if task.given_z is None else task.source.rows._replace(z=task.given_z)
            tables["train"] = frames.of_set(task, "train", seen, self.predict(seen.inputs))
        return tables | {
            name: frames.of_set(task, name, rows, self._set_predictions[name]) for name, rows in task.splits.items()
        }

    def evaluate(self, plot: str | os.PathLike[str] | None = None, margin: float = MARGIN) -> dict[str, Any]:
        """Return the summary: errors and a verdict on the dependence for each scored set, and warnings.

        Args:
          plot: a file in which to draw the curves and the predictions.
          margin: the dependence that counts as negligible, above the constraint's tolerance.
        """
        check_margin(margin)
        accepted, criterion = min(margin + (self.run["tolerance"] or 0), 1), self.run["criterion"]
        scores = evaluation.score(self.task, self.model, self._set_predictions, accepted, criterion, self.seed)
        summary = {"data": self.task.description, **self.run, "margin": margin, **scores}
        summary["warnings"] = warnings.warnings(summary, self.task, self._set_predictions["test"], self.curves)
        if plot is not None:
            report.plot(Path(plot), summary, self.task, self._set_predictions, self.curves)
        return summary
