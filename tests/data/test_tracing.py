"""A compiled function is not shared between runs of a user's code."""

import numpy as np
import optax
from flax import nnx

from ci_measures.datasets.batch import Batch
from ci_measures.training import make_task, train


def test_each_training_sees_the_model_as_it_is(rng):
    outside = {"gain": 1.0}

    class Gained(nnx.Linear):
        def __call__(self, x):
            return outside["gain"] * super().__call__(x)

    x = rng.normal(size=(200, 1))
    task, model = make_task(Batch(x, x, rng.normal(size=(200, 1)), x)), Gained(1, 1, rngs=nnx.Rngs(0))
    first = train(task, model, None, optax.sgd(0.3), steps=25, batch_size=16)
    assert np.allclose(first.predict(x), x, atol=0.01)
    outside["gain"] = 0.0
    second = train(task, model, None, optax.sgd(0.3), steps=25, batch_size=16)
    assert second.curves[-1]["task_loss"] > 0.5 and not second.predict(x).any()
