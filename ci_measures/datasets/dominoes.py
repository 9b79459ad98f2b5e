"""Dominoes: tell a pullover from a coat, although the sneaker or bag beside it usually gives the answer away."""

import numpy as np

from ci_measures.datasets import cells
from ci_measures.datasets.batch import Batch
from ci_measures.datasets.fashion import Photographs

_LEFT = np.array([2, 4])  # Fashion-MNIST's pullover and coat, which are hard to tell apart
_RIGHT = np.array([7, 8])  # its sneaker and bag, which are easy
# Together the sets use each of a class's 6,000 training photographs once.
SIZES = {
    "train": (1900, 100),
    "validation": (475, 25),
    "test": (950, 50),
    "ood_validation": (250, 250),
    "ood": (1000, 1000),
}


def sets(photographs: Photographs, rng: np.random.Generator) -> dict[str, Batch]:
    """Return standardised images of 14×28 pixels. Y is the class of the left half, and Z that of the right."""
    y, z = cells.labels(SIZES, rng)
    halves = [cells.deal(classes, photographs.labels, rng, "photographs") for classes in (_LEFT[y], _RIGHT[z])]
    return cells.sets(np.concatenate([photographs.images[half] for half in halves], axis=2), y, z, SIZES)
