"""Writes the text that a run ends with, and draws its plot."""

from pathlib import Path
from typing import Any

import numpy as np
import scipy.special

from ci_measures.data.tasks.frames import column_names
from ci_measures.data.tasks.task import Task
from ci_measures.inference.gaps import Gap
from ci_measures.inference.verdict import WORST_FIRST
from ci_measures.system.plots import literal, log_if_wide, new_figure, save, whole_ticks
from ci_measures.training.metrics import Curves

_PLOTTED_ROWS = 2000  # more points would only cover each other
_SHOWN_LINES = 12  # of gaps or error rates; the summary's file has them all


def _sizes(summary: dict[str, Any]) -> str:
    return ", ".join(
        f"{name} {size['rows']:,}"
        + (f" in {size['groups']:,} groups" if size["groups"] else "")
        + (f" ({size['labelled_rows']:,} with Z)" if size.get("labelled_rows", size["rows"]) < size["rows"] else "")
        for name, size in summary["sets"].items()
    )


def _figure(summary: dict[str, Any], name: str) -> str:
    """Return a figure of the summary as text, with its interval and the best constant's figure if it has them."""
    interval = summary.get(f"{name}_interval")
    constant = summary.get("_constant_".join(name.rsplit("_", 1))) if "_" in name else None
    text = f"{summary[name]:.4g}" + (" ({:.4g} to {:.4g})".format(*interval) if interval else "")
    return text + ("" if constant is None else f", best constant {constant:.4g}")


def _first_few(title: str, lines: list[str], place: str) -> list[str]:
    more = [f"and {len(lines) - _SHOWN_LINES:,} more, in {place}"] if len(lines) > _SHOWN_LINES else []
    return [title, *(f"  {line}" for line in lines[:_SHOWN_LINES] + more)] if lines else []


def _groups(summary: dict[str, Any]) -> list[str]:
    rates = [rate for rate in summary["error_rates"] if rate["set"] == "test" and rate["class"] is not None]
    rates.sort(key=lambda rate: -rate["low"] if len(rates) > _SHOWN_LINES else 0)
    rate_line = "{column}={group}, class {class}, {rows:,} rows: {error_rate:.3f} ({low:.3f} to {high:.3f})"
    gaps = [str(Gap(**gap)) for gap in summary["ci_test"].get("gaps", ())]
    return [
        *_first_few("Error rates on the test rows:", list(map(rate_line.format_map, rates)), "error_rates.csv"),
        *_first_few("Each group's gap from other test rows with the same Y:", gaps, "gaps.csv"),
    ]


def _closing(summary: dict[str, Any]) -> list[str]:
    """Return the worst verdict, after its set's warnings. A tie goes to the test set, and last to validation."""
    if not (verdicts := summary["verdicts"]):
        return [summary["finding"]]
    name = min(verdicts, key=lambda name: (WORST_FIRST.index(verdicts[name]), name != "test", name == "validation"))
    details = summary["sets"][name]["verdict"]
    warnings = [] if name == "test" else details["warnings"]
    return [*(f"Warning, on the {name} rows: {warning}" for warning in warnings), details["conclusion"]]


def describe(summary: dict[str, Any]) -> str:
    """Return the text that a run ends with."""
    test = summary["ci_test"]
    setting = "" if summary["tolerance"] is None else f", tolerance {summary['tolerance']:g}"
    setting += "" if summary["gamma"] is None else f", γ = {summary['gamma']:g}"
    if summary["gamma_unit"] not in (None, 1):
        setting += f" × the best constant's loss, {summary['gamma_unit']:.3g}"
    own = summary["task_figures"]
    method = "no penalty" if summary["penalty"] == "none" else f"{summary['method']}{setting}"
    entries = {**summary["parts"], "rows": _sizes(summary)}
    for name, value in summary.items():
        is_shown = name in own or (name.endswith(("mse", "accuracy", "error_gap", "vcf")) and "_constant_" not in name)
        if is_shown and value is not None:
            entries[name] = _figure(summary, name)
    low, high = test["effect_interval"]
    effect = f"effect size {test['effect_size']:.2f} ({low:.2f} to {high:.2f}), p = {test['pvalue']:.3g}"
    entries["held-out dependence"] = effect
    entries["verdicts"] = ", ".join(f"{name} {verdict}" for name, verdict in summary["verdicts"].items())
    lines = [f"{summary['data']}; {method}, {summary['steps']:,} steps"]
    lines += [f"  {name:{max(map(len, entries))}}  {text}" for name, text in entries.items() if text]
    lines += _groups(summary)
    lines += [f"Warning: {warning}" for warning in summary["warnings"]]
    return "\n".join(line.rstrip() for line in lines + _closing(summary))


def _draw_predictions(figure: Any, axes: Any, task: Task, name: str, prediction: np.ndarray) -> None:
    """Draw one set's predictions against the target, coloured by Z. Rows without a Z are grey."""
    batch, prediction = task.splits[name], prediction[:_PLOTTED_ROWS]
    target, z = batch.target[:_PLOTTED_ROWS, 0], np.asarray(batch.z[:_PLOTTED_ROWS, 0], float)
    targets = task.encodings.get("targets")
    if task.classes:
        prediction = scipy.special.softmax(prediction, axis=1)[np.arange(len(target)), target, None]
        target = target + np.random.default_rng(0).uniform(-0.3, 0.3, len(target))
        whole_ticks(axes)
        axes.set(xlabel=literal(targets[0]["name"]) if targets else "class", ylabel="probability of the true class")
    else:
        axes.set(xlabel=f"{literal(targets[0]['name'])} (standardised)" if targets else "target", ylabel="prediction")
    axes.scatter(target[np.isnan(z)], prediction[np.isnan(z), 0], color="0.6", s=2)
    points = axes.scatter(target, prediction[:, 0], c=z, s=5, cmap="coolwarm")
    figure.colorbar(points, ax=axes, label=literal(column_names("z", task.z_names, batch.z)[0]))


def plot(path: Path, summary: dict[str, Any], task: Task, predictions: dict[str, np.ndarray], curves: Curves) -> None:
    """Draw the learning curves, and the predictions against the target for each scored set but validation."""
    shown = [name for name in predictions if name != "validation"]
    figure, (loss_axes, penalty_axes, *panels) = new_figure(2 + len(shown))
    watched = "dependence" if "dependence" in curves[-1] else "penalty"
    for axes, name in ((loss_axes, "task_loss"), (penalty_axes, watched)):
        axes.plot([line["step"] for line in curves], [line[name] for line in curves], marker=".")
        whole_ticks(axes)
        axes.set(xlabel="step", ylabel=name.replace("_", " "))
    if task.loss is None:
        loss_axes.axhline(task.baseline_loss, color="0.4", linestyle=":", label="best constant")
        log_if_wide(loss_axes)
        loss_axes.legend(frameon=False)
    for axes, name in zip(panels, shown, strict=True):
        _draw_predictions(figure, axes, task, name, predictions[name])
        title = {"test": "held out", "ood": "out of distribution"}.get(name, literal(name))
        score = f"accuracy {summary[f'{name}_accuracy']:.3f}" if task.classes else f"MSE {summary[f'{name}_mse']:.3g}"
        axes.set_title(f"{title}: {score}")
    save(figure, path)
