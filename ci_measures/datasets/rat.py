"""The rat task of SplitKCI: simulated head-direction and grid cells, by RatInABox."""

from typing import NamedTuple

import numpy as np

from ci_measures.system.optional import require

_CELLS = 100
_COHERENCE_TIME = 0.08
_TIME_STEP = 0.05
_STEPS_PER_ROW = 16  # ten coherence times, so that the noise of two rows is independent
_WARM_UP_ROWS = 100
# RatInABox steps its noise of 0.1 by Euler's method, which settles at this deviation. It is drawn for each row instead.
_NOISE = 0.1 * (1 - _TIME_STEP / _COHERENCE_TIME / 2) ** -0.5


class Recording(NamedTuple):
    """Firing rates, one column per cell, and the animal's position and heading."""

    head: np.ndarray
    other_head: np.ndarray
    grid: np.ndarray
    pose: np.ndarray

    def sample(self, rng: np.random.Generator, n: int, dependent: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return `n` distinct rows of (x, z, y)."""
        rows = rng.choice(len(self.pose), n, replace=False)
        head = np.maximum(self.head[rows], 0)
        x = head if dependent else np.maximum(self.other_head[rows], 0)
        return x, np.maximum(head + self.grid[rows] - 1, 0), self.pose[rows]


def simulate(rows: int, seed: int) -> Recording:
    """Return a recording of a rat that walks round a walled square."""
    ratinabox = require("ratinabox", extra="rat")
    saved_state = np.random.get_state()  # RatInABox draws from NumPy's global generator
    np.random.seed(seed)
    try:
        box = ratinabox.Environment()
        corners = np.array([[0.25, 0.25], [0.25, 0.75], [0.75, 0.75], [0.75, 0.25]])
        for wall in zip(corners, np.roll(corners, 1, axis=0), strict=True):
            box.add_wall(np.array(wall))
        motion = dict.fromkeys(("speed_coherence_time", "rotational_velocity_coherence_time"), _COHERENCE_TIME)
        rat = ratinabox.Agent(box, {**motion, "speed_mean": 0.2, "dt": _TIME_STEP, "save_history": False})
        rat.pos = np.array([0.1, 0.1])
        head = ratinabox.HeadDirectionCells(rat, {"n": _CELLS})
        grid = ratinabox.GridCells(rat, {"n": _CELLS, "gridscale": np.linspace(0.2, 0.6, _CELLS)})
        recorded = []
        for _ in range(_WARM_UP_ROWS + rows):
            for _ in range(_STEPS_PER_ROW):
                rat.update()
            recorded.append((head.get_state()[:, 0], grid.get_state()[:, 0], [*rat.pos, *rat.head_direction]))
    finally:
        np.random.set_state(saved_state)
    head_rates, grid_rates, pose = (np.array(part) for part in zip(*recorded[_WARM_UP_ROWS:], strict=True))
    noise = np.random.default_rng(seed).normal(scale=_NOISE, size=(3, rows, _CELLS))
    return Recording(head_rates + noise[0], head_rates + noise[1], grid_rates + noise[2], pose)
