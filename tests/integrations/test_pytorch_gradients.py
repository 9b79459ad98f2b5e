import jax
import numpy as np
import pytest

import ci_measures as cim


@pytest.mark.parametrize("cls", [cim.Circe, cim.NormalizedCirce, cim.Hscic, cim.Gcm, cim.Hsic])
def test_pytorch_gradients_equal_jax_gradients(cls, rng):
    torch = pytest.importorskip("torch")
    from ci_measures.integrations.pytorch import TorchPenalty

    x, z, y = rng.normal(size=(3, 48, 2)).astype(np.float32)
    penalty = cls.fit(z=z, y=y)
    value, gradient = jax.jit(jax.value_and_grad(lambda x: 3 * penalty(x, z=z, y=y)))(x)
    features = torch.tensor(x.T, dtype=torch.float64, requires_grad=True)
    loss = 3 * TorchPenalty(penalty)(features.T, z=torch.tensor(z), y=y)
    loss.backward()
    assert loss.item() == pytest.approx(float(value), rel=1e-3) and loss.dtype == torch.float64
    np.testing.assert_allclose(features.grad.T, gradient, atol=1e-3 * np.abs(gradient).max())


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_the_pytorch_constraint_follows_jax_and_resumes_from_its_state_dict(torch, rng, tmp_path):
    from ci_measures.integrations.pytorch import TorchConstraint

    x, z, y = rng.normal(size=(3, 64, 2)).astype(np.float32)
    constraint, rows = cim.CirceConstraint.fit(z=z, y=y), {"z": z, "y": y, "mask": np.arange(64) < 60}
    module, state = TorchConstraint(constraint), constraint.init(x)
    for _ in range(3):
        module(torch.tensor(x), **rows)
        state = constraint(x, state, **rows)[1]
    torch.save(torch.nn.Sequential(module).half().state_dict(), tmp_path / "saved.pt")
    resumed = TorchConstraint(cim.CirceConstraint.fit(z=z[:40], y=y[:40]))
    torch.nn.Sequential(resumed).load_state_dict(torch.load(tmp_path / "saved.pt"))

    value, gradient = jax.value_and_grad(lambda x: constraint(x, state, **rows)[0])(x)
    features = torch.tensor(x, requires_grad=True)
    resumed.eval()(features, **rows)
    term = resumed.train()(features, **rows)
    term.backward()
    assert term.item() == pytest.approx(float(value), rel=1e-3) and resumed.state.moments.batches == 4
    np.testing.assert_allclose(features.grad, gradient, atol=1e-3 * np.abs(gradient).max())


def test_pytorch_keeps_small_half_gradients_and_refuses_a_second_derivative(torch, rng):
    from ci_measures.integrations.pytorch import TorchPenalty

    x, z, y = rng.normal(size=(3, 512, 2)).astype(np.float16)
    penalty = TorchPenalty(cim.Circe.fit(z=z, y=y))
    half, single = (torch.tensor(x, dtype=dtype, requires_grad=True) for dtype in (torch.float16, torch.float32))
    for features in (half, single):
        (2**16 * penalty(features, z=z, y=y)).backward()
    np.testing.assert_allclose(half.grad, single.grad, rtol=2e-3, atol=1e-6)
    (gradient,) = torch.autograd.grad(penalty(single, z=z, y=y) + (single**3).sum(), single, create_graph=True)
    with pytest.raises(RuntimeError, match="once only"):
        gradient.sum().backward()
