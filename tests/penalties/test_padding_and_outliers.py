"""Penalties on batches with padding, and with a wild row."""

import jax
import numpy as np
import pytest

import ci_measures as cim
from ci_measures.penalties.baselines import Cdcor


def draw(rng, rows, columns=1):
    y, noise, other = rng.normal(size=(3, rows, columns)).astype(np.float32)
    return y + noise + 0.5 * other, y + noise, y


def padded(arrays, mask):
    results = [np.full((len(mask), array.shape[1]), np.nan, np.float32) for array in arrays]
    for result, array in zip(results, arrays, strict=True):
        result[mask] = array
    return results


@pytest.mark.parametrize(
    ("cls", "options", "is_large"),
    [
        *((cls, {}, False) for cls in (cim.Circe, cim.NormalizedCirce, cim.Hscic, cim.Gcm, Cdcor)),
        (cim.Hsic, {"biased": True}, False),
        (cim.Hscic, {"ridge": 0.01}, True),
    ],
)
def test_padding_changes_no_value_and_no_gradient(cls, options, is_large, rng):
    rows, real = (1100, 600) if is_large else (80, 45)  # a large batch is taken in blocks, and its regression factored
    (_, z, y), (x, batch_z, batch_y) = draw(rng, 200), draw(rng, real)
    penalty, mask = cls.fit(z=z, y=y, **options), rng.permutation(rows) < real
    batch = np.hstack([x, batch_y**2]), batch_z, batch_y
    call = jax.jit(jax.value_and_grad(lambda x, z, y, mask: penalty(x, z=z, y=y, mask=mask)))
    (expected, slopes), (value, gradient) = call(*batch, None), call(*padded(batch, mask), mask)
    assert float(value) == pytest.approx(float(expected), rel=2e-3)
    np.testing.assert_allclose(gradient[mask], slopes, atol=5e-3 * np.abs(slopes).max())
    assert not np.any(gradient[~mask])
    for real_rows in (0, 3):
        value, gradient = call(*padded(batch, mask), mask & (mask.cumsum() <= real_rows))
        assert value == 0 and not np.any(gradient)


def test_the_previous_batch_may_be_padded(rng):
    (x, z, y), (old, _, old_y), mask = draw(rng, 60), draw(rng, 40), np.arange(60) >= 20
    penalty = cim.Gcm.fit(z=z, y=y)
    call = jax.jit(lambda *previous: penalty(x, z=z, y=y, previous=previous))
    assert float(call(*padded((old, old_y), mask), mask)) == pytest.approx(float(call(old, old_y)), rel=1e-3)


@pytest.mark.parametrize(
    ("mask", "message"),
    [(np.ones(9), "mask has 9 rows"), (np.ones((10, 2)), "one value for each"), (np.full(10, 0.5), "booleans")],
)
def test_a_bad_mask_is_refused(mask, message, rng):
    x, z, _ = draw(rng, 10)
    with pytest.raises(ValueError, match=message):
        cim.Hsic.fit(z=z)(x, z=z, mask=mask)


@pytest.mark.parametrize("columns", [1, 3])
def test_one_wild_feature_does_not_hide_the_dependence(columns, rng):
    (_, z, y), (x, batch_z, batch_y) = draw(rng, 400), draw(rng, 256)
    penalty, x = cim.NormalizedCirce.fit(z=z, y=y), np.hstack([x, draw(rng, 256, columns - 1)[0]])
    call = jax.jit(jax.value_and_grad(lambda x: penalty(x, z=batch_z, y=batch_y)))
    value, gradient = call(x)
    assert float(call(x * np.float32([1, 1, 300])[None, -columns:])[0]) == pytest.approx(float(value), rel=0.05)
    for wild in (300, -1e6):
        x[7, -1] = wild
        found, slopes = call(x)
        assert float(found) == pytest.approx(float(value), rel=0.15)
        assert np.corrcoef(np.delete(slopes, 7, 0).ravel(), np.delete(gradient, 7, 0).ravel())[0, 1] > 0.8
