"""SplitKCI."""

import dataclasses
from typing import ClassVar

import equinox as eqx

from ci_measures.methods.kci import Kci


class SplitKci(Kci):
    """KCI with less bias from the regressions (Pogodin, Schrab, Li, Sutherland and Gretton, arXiv:2402.13196).

    Kᶜ_X is the symmetric part of ⟨k(xᵢ, ·) − μ̂⁽¹⁾(yᵢ), k(xⱼ, ·) − μ̂⁽²⁾(yⱼ)⟩, for two regressions on disjoint halves
    of the training rows, whose errors are independent. It takes the arguments of `Kci`. With the default regression
    the default split is "auto", the authors' rule: it tests fewer rows where both regressions are biased.

    Attributes:
      split_z: halve the regression of Z too, as the paper does. Without it, this is the paper's "A only" variant.
    """

    _: dataclasses.KW_ONLY
    split_z: bool = eqx.field(static=True, default=False)

    _default_split: ClassVar[float | str] = "auto"

    @property
    def _regression_counts(self) -> tuple[int, int]:
        return 2, 2 if self.split_z else 1
