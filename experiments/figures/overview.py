"""The README's picture: a linear model is trained with and without the constraint, then tested on new rows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from flax import nnx
from matplotlib.figure import Figure

import ci_measures as cim
from ci_measures.system.plots import new_figure
from ci_measures.training import Batch, make_task, train

_STEPS, _NEW_ROWS = 500, 400


def _people(key: jax.Array, size: int) -> Batch:
    """The groups differ in Y, so a model with a noisy measure of Y gains by reading the group too."""
    side, own, noise = jax.random.normal(key, (3, size))
    group = (side > 0).astype(float)
    y = own + 2 * group - 1
    return Batch(inputs=jnp.stack([y + noise, group], axis=1), target=y, z=group, y=y)


def overview() -> pd.DataFrame:
    task, new, tables = make_task(_people), _people(jax.random.key(1), _NEW_ROWS), []
    constraint = cim.CirceConstraint.fit(z=task.fit_rows.z, y=task.fit_rows.y)
    for name, regularizer in {"Trained as usual": None, "Trained under the constraint": constraint}.items():
        optimizer = optax.adam(optax.cosine_decay_schedule(0.03, _STEPS))
        x = train(task, nnx.Linear(2, 1, rngs=nnx.Rngs(0)), regularizer, optimizer, steps=_STEPS).predict(new.inputs)
        result = cim.ci_test(x, new.z, given=new.y)
        rows = pd.DataFrame({"x": x.ravel(), "z": new.z, "y": new.y}).round(3)
        tables.append(rows.assign(model=name, pvalue=result.pvalue, effect_size=round(result.effect_size, 3)))
    return pd.concat(tables)


def draw(table: pd.DataFrame) -> Figure:
    figure, panels = new_figure(2)
    for axes, (name, rows) in zip(panels, table.groupby("model", sort=False), strict=True):
        for label, (_, group) in zip(("one group", "the other"), rows.groupby("z"), strict=True):
            axes.scatter(group["y"], group["x"], s=9, alpha=0.4)
            axes.plot(*np.polynomial.Polynomial.fit(group["y"], group["x"], 1).linspace(2), linewidth=2.5, label=label)
        pvalue, effect_size = rows[["pvalue", "effect_size"]].iloc[0]
        verdict = "p < 0.001" if pvalue < 0.001 else f"p = {pvalue:.2f}"
        axes.set(xlabel="Y: the truth", ylabel="X: the prediction")
        axes.set_title(f"{name}\nci_test: {verdict}, effect size {effect_size:.2f}")
    panels[0].sharey(panels[1])
    panels[0].legend(title="Z", frameon=False)
    return figure
