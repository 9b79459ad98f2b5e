"""The PyTorch bridges under the transforms and precisions of a training loop."""

import contextlib
import copy
import datetime
import io
import socket
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import ci_measures as cim
from ci_measures.penalties import storage
from ci_measures.records import migrations

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

from ci_measures.integrations.pytorch import TorchConstraint, TorchPenalty, autograd  # noqa: E402

PATIENCE = datetime.timedelta(minutes=3)  # for the other process
X, Z, Y = torch.tensor(np.random.default_rng(0).normal(size=(3, 512, 1))).half().float()


def fit(rows=slice(None)):
    return cim.CirceConstraint.fit(z=Z[rows].numpy(), y=Y[rows].numpy())


@pytest.fixture(scope="module")
def fitted():
    return fit()


@pytest.fixture(scope="module", params=["penalty", "constraint"])
def module(request, fitted):
    if request.param == "penalty":
        return TorchPenalty(cim.Circe.fit(z=Z.numpy(), y=Y.numpy()))
    constraint = TorchConstraint(fitted)
    constraint(X + Z, z=Z, y=Y)
    return constraint.eval()


def gradient(function, features):
    features = features.clone().requires_grad_()
    return torch.autograd.grad(function(features), features)[0]


def test_functional_gradients_equal_backward(module):
    y = Y.numpy()

    def loss(x, z=Z):
        return 3 * module(2 * x, z=z + 0, y=y)

    expected = gradient(loss, X)
    assert expected.abs().max() > 0
    torch.testing.assert_close(torch.func.grad(loss)(X, Z), expected)
    torch.testing.assert_close(torch.func.jacrev(loss)(X), expected)


def test_a_functional_gradient_steps_the_constraint_once(fitted):
    constraint = TorchConstraint(fitted)
    torch.func.grad(lambda x: constraint(x, z=Z, y=Y))(X)
    assert constraint.state.moments.batches == 1


def test_what_cannot_be_computed_is_refused(module):
    def loss(x):
        return module(x, z=Z, y=Y) + (x**3).sum()

    features = X.clone().requires_grad_()
    (first,) = torch.autograd.grad(loss(features), features, create_graph=True)
    with pytest.raises(RuntimeError, match="once only"):
        torch.autograd.grad(first.sum(), features)
    with pytest.raises(RuntimeError, match="once only"):
        torch.func.grad(lambda x: torch.func.grad(loss)(x).sum())(X)
    with pytest.raises(RuntimeError, match="cannot be mapped"):
        torch.func.vmap(loss)(torch.stack([X, X]))
    with pytest.raises(RuntimeError, match="no forward-mode"):
        torch.func.jvp(loss, (X,), (X,))


def test_loss_scaling_keeps_small_half_gradients(module):
    def scaled(x):
        return 2**16 * (5e-5 * module(x, z=Z, y=Y))

    half, single = gradient(scaled, X.half()), gradient(scaled, X)
    assert ((single / 2**16).half() == 0).float().mean() > 0.1
    torch.testing.assert_close(half.float(), single, rtol=2e-3, atol=1e-7)


def test_padding_gets_no_gradient_and_changes_no_other(module):
    mask = torch.arange(512) < 400
    found = gradient(lambda x: module(x, z=Z, y=Y, mask=mask), torch.where(mask[:, None], X, torch.nan))
    expected = gradient(lambda x: module(x, z=Z[mask], y=Y[mask]), X[mask])
    torch.testing.assert_close(found[mask], expected, rtol=0, atol=1e-3 * float(expected.abs().max()))
    assert not found[~mask].any()


class Model(torch.nn.Module):
    def __init__(self, fitted):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.constraint = torch.nn.Linear(2, 1), TorchConstraint(fitted)

    def forward(self, inputs, z, y):
        prediction = self.linear(inputs)
        term = self.constraint(prediction, z=z, y=y)
        return ((prediction - y) ** 2).sum() / len(X) + term + term**2  # the square makes a checkpoint keep the term


def batch(step):
    """Each step has other values in the same shapes, and inputs that re-entrant checkpointing will differentiate."""
    x, z, y = X.roll(step), Z.roll(2 * step), Y.roll(3 * step)
    return torch.cat([x + y, z], 1).requires_grad_(), z, y


def trained(model, call, steps=4):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(steps):
        optimizer.zero_grad()
        call(step)
        optimizer.step()
    return model


def numbers(model):
    """The parameters and the constraint's state."""
    leaves = [*(parameter.detach() for parameter in model.parameters()), *jax.tree.leaves(model.constraint.state)]
    return np.concatenate([np.asarray(leaf).ravel() for leaf in leaves])


def test_accumulated_gradients_are_those_of_jax(fitted):
    module, state, gain = TorchConstraint(fitted), fitted.init(X.numpy()), torch.ones((), requires_grad=True)
    step, expected = jax.jit(jax.grad(lambda x, *rest: fitted(x, rest[0], z=rest[1], y=rest[2]), has_aux=True)), 0
    for inputs, z, y in map(batch, range(4)):
        features = inputs.detach().sum(1, keepdim=True)
        (module(gain * features, z=z, y=y) / 4).backward()
        slope, state = step(features.numpy(), state, z.numpy(), y.numpy())
        expected += float((slope * features.numpy()).sum()) / 4
    assert abs(expected) > 0.01 and gain.grad.item() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize("calls", [1, 3])
def test_checkpointing_changes_no_gradient_and_no_state(fitted, use_reentrant, calls):
    def losses(function, step):
        return sum((1 + call) * function(*batch(calls * step + call)) for call in range(calls))

    def in_a_checkpoint(*rows):
        return checkpoint(checkpointed, *rows, use_reentrant=use_reentrant)

    plain, checkpointed = Model(fitted), Model(fitted)
    trained(plain, lambda step: losses(plain, step).backward())
    trained(checkpointed, lambda step: losses(in_a_checkpoint, step).backward())
    np.testing.assert_allclose(numbers(checkpointed), numbers(plain), rtol=1e-4, atol=1e-6)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_loads_into_a_new_module(fitted, tmp_path):
    import torch.distributed.checkpoint as distributed_checkpoint

    model, new = Model(fitted), Model(fitted)
    distributed_checkpoint.save(
        trained(model, lambda i: model(*batch(i)).backward()).state_dict(), checkpoint_id=tmp_path
    )
    distributed_checkpoint.load(entries := new.state_dict(), checkpoint_id=tmp_path)
    new.load_state_dict(entries)
    np.testing.assert_array_equal(numbers(new), numbers(model))


def test_a_moving_average_of_state_dicts_is_one_of_the_states(fitted):
    model, averaged, integrals = Model(fitted), Model(fitted), []
    average = copy.deepcopy(model.state_dict())
    for step in range(3):
        model(*batch(step))
        integrals.append(model.constraint.state.multipliers.integral)
        for name, value in model.state_dict().items():
            average[name].mul_(0.9).add_(value, alpha=0.1)
    averaged.load_state_dict(average)
    expected = np.average(integrals, axis=0, weights=[0.81, 0.9, 1])
    np.testing.assert_allclose(averaged.constraint.state.multipliers.integral, expected, atol=1e-6)
    assert expected.any() and averaged(*batch(0)).isfinite()


def test_a_wide_layers_state_dict_has_its_size_once_the_columns_are_given(fitted):
    wide = TorchConstraint(fitted, columns=800)
    (new := TorchConstraint(fitted)).load_state_dict(wide.state_dict())
    assert len(wide.get_extra_state()) > len(TorchConstraint(fitted).get_extra_state())
    assert new.state.moments.covariance.shape == (800, 800)


def test_a_state_dict_of_the_first_release_loads(fitted):
    stored = (Path(__file__).parents[1] / "stored/v1-state_dict.npz").read_bytes()
    module, again = TorchConstraint(fitted), TorchConstraint(fitted)
    module.load_state_dict({"_extra_state": torch.frombuffer(bytearray(stored), dtype=torch.uint8)})
    again.load_state_dict(module.state_dict())
    assert float(again.constraint.controller.averaging_rate) == pytest.approx(0.075)
    assert float(again.state.multipliers.squared_violation_mean) == pytest.approx(0.01567439, rel=1e-5)
    constraint, state, _ = migrations.torch_state(*storage.read(io.BytesIO(stored), "the fixture"))
    y = np.linspace(-1, 1, 24)
    z = np.cos(7 * y) + np.sin(40 * y)
    assert again(z + y, z=z, y=y).item() == pytest.approx(float(constraint(z + y, state, z=z, y=y)[0]), rel=1e-4)


def test_a_tensor_is_exported_while_its_own_gpu_is_current(monkeypatch):
    current, tensor = ["cuda:0"], mock.Mock(is_cuda=True, device="cuda:1")
    tensor.detach().to().contiguous.return_value = tensor

    @contextlib.contextmanager
    def on(device):
        current.append(device)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", on)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax.dlpack, "from_dlpack", lambda _: current[-1])
    assert autograd._to_jax(tensor) == "cuda:1" and current == ["cuda:0"]


def train_as_one_of_two(rank, folder):
    """The processes have shares of unequal size, and the second has another fit, which it must give up."""
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2, timeout=PATIENCE)
    model, share = Model(fit(slice(100) if rank else slice(None))), slice(200, None) if rank else slice(200)
    parallel = torch.nn.parallel.DistributedDataParallel(model)

    def accumulate(step):
        with parallel.no_sync():
            parallel(*(values[share] for values in batch(2 * step))).backward()
        parallel(*(values[share] for values in batch(2 * step + 1))).backward()

    try:
        return numbers(trained(model, accumulate))
    finally:
        torch.distributed.destroy_process_group()


def test_two_processes_share_one_state_and_train_as_one_would(fitted, tmp_path, start, finish, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
    other, model = start(__file__, tmp_path), Model(fitted)

    def accumulate(step):
        for inputs, z, y in map(batch, (2 * step, 2 * step + 1)):
            half_of_the_errors = ((model.linear(inputs) - y) ** 2).mean() / 2  # the processes' sums are averaged
            (model(inputs, z, y) - half_of_the_errors).backward()

    expected = numbers(trained(model, accumulate))
    first = train_as_one_of_two(0, tmp_path)
    finish(other)
    np.testing.assert_array_equal(first, np.load(tmp_path / "second.npy"))
    np.testing.assert_allclose(first, expected, rtol=2e-3, atol=1e-4)


if __name__ == "__main__":
    np.save(Path(sys.argv[1], "second.npy"), train_as_one_of_two(1, sys.argv[1]))
