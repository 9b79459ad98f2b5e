"""The default optimiser, and a function that builds any other from its name."""

from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

from ci_measures.core import checks
from ci_measures.core.arrays import Array
from ci_measures.core.pytree import Module
from ci_measures.system import plugins

LEARNING_RATE = 2e-3
WEIGHT_DECAY = 0.5
WARMUP_STEPS = 20
_OPTAX_NAMES = ("adamw", "adam", "sgd", "rmsprop", "adagrad", "adafactor", "adabelief", "lamb", "lion", "nadamw")


class Schedule(Module):
    """A linear warm-up times a cosine decay. Optax's lengths are static, so here the step is scaled instead."""

    peak: Any
    steps: Any
    warmup_steps: Any

    @classmethod
    def over(cls, steps: int, peak: float = LEARNING_RATE, warmup_steps: int = WARMUP_STEPS) -> "Schedule":
        return cls(*np.array([peak, steps, warmup_steps], np.float32))

    def __call__(self, step: Any) -> Array:
        step = jnp.asarray(step, float)
        warmup = optax.linear_schedule(0.0, 1.0, 1)((step + 1) / (self.warmup_steps + 1))
        return self.peak * warmup * optax.cosine_decay_schedule(1.0, 1)(step / self.steps)


class AdamW(Module):
    """`optax.adamw` with its numbers as leaves, so that the runs of a sweep share one compiled step.

    `optax.inject_hyperparams` would leave the schedule static, and compiling takes longer than a small model's run.
    """

    schedule: Schedule
    weight_decay: Any

    def _transformation(self) -> optax.GradientTransformation:
        return optax.adamw(self.schedule, weight_decay=self.weight_decay)

    def init(self, params: Any) -> Any:
        return self._transformation().init(params)

    def update(self, gradients: Any, state: Any, params: Any) -> tuple[Any, Any]:
        return self._transformation().update(gradients, state, params)


def is_optimizer(value: object) -> bool:
    return hasattr(value, "init") and hasattr(value, "update") and not isinstance(value, type)


def find(name: str) -> Any:
    """Return the optimiser, or the function that makes one, that the name stands for."""
    if plugins.is_reference(name):
        return plugins.load(name)
    checks.one_of("optimizer.name", name, [*_OPTAX_NAMES, "FILE.py:name"])
    return getattr(optax, name)


def build(
    name: str,
    kwargs: Mapping[str, Any],
    *,
    steps: int,
    learning_rate: float,
    weight_decay: float,
    warmup_steps: int,
    changed: Collection[str] = (),
) -> Any:
    """Return the optimiser. Each of the settings in `changed` that it does not take gets a warning."""
    found, schedule = find(name), Schedule.over(steps, learning_rate, warmup_steps)
    if found is optax.adamw and not kwargs:
        return AdamW(schedule, np.float32(weight_decay))
    offered = {
        "learning_rate": schedule,
        "peak_learning_rate": learning_rate,
        "weight_decay": weight_decay,
        "warmup_steps": warmup_steps,
        "steps": steps,
    }
    taken = set() if is_optimizer(found) else plugins.parameters(found)
    if "learning_rate" in taken:  # it gets the schedule, which holds the warm-up
        taken.add("warmup_steps")
    if "peak_learning_rate" in taken:
        taken.add("learning_rate")
    plugins.warn_unused(name, [f"optimizer.{field}" for field in changed if field in offered and field not in taken])
    return found if is_optimizer(found) and not kwargs else plugins.call(found, offered, kwargs)
