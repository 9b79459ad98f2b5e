"""The interface of a training method that replaces the loss. It sees the whole batch, and may keep a state."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from ci_measures.core.pytree import Module


class Forward(NamedTuple):
    """One training step's batch and the model's outputs, as an `Objective` gets them.

    Attributes:
      prediction: (rows, columns), or logits for classes. If the model has a layer `for_loss`, it is that.
      target: (rows, columns), or integers of shape (rows,) for classes.
      z: (rows, columns).
      y: likewise.
      weights: (rows,). Their mean over the training set is 1, and they are all 1 if the task has none.
      loss: a function that returns the task's loss for each row, given this prediction or one that you changed.
      layers: the model's outputs by name.
      inputs: what the model was given.
    """

    prediction: Any
    target: Any
    z: Any
    y: Any
    weights: Any
    loss: Callable[[Any], jax.Array]
    layers: dict[str, Any]
    inputs: Any


class Objective(Module):
    """The trainer minimises an objective in place of the mean loss. Give one to `train` as the regularizer.

    A subclass declares its fields, and gives `__call__`. For `regularizer.name` it may also have a class method `fit`,
    which gets the training rows' `z` and `y`, and whichever of `target`, `classes`, `weights`, `loss`,
    `z_labels` and `y_labels` it names.
    """

    def init(self, model: Any) -> Any:
        """Return the first state: any pytree of arrays, which is kept in the checkpoints. By default it is None.

        Args:
          model: before training.
        """
        return None

    @abc.abstractmethod
    def __call__(self, forward: Forward, state: Any) -> tuple[jax.Array, Any]:
        """Return the number to minimise, and the next state, whose shapes must not change. This runs under `jit`.

        Args:
          forward: the batch, and what the model made of it.
          state: from `init`, or from the previous step.
        """

    def finish(self, model: Any, task: Any) -> None:
        """Change the model's parameters in place after the last step, outside `jit`. By default nothing is done.

        Args:
          model: with dropout off and batch statistics frozen.
          task: what it was trained on.
        """
