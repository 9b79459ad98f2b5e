"""The work that is timed. Each case sets up its data and returns the call to time.

Imports are inside the cases, so that a process pays in time and memory for its own library alone.
"""

import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

Call = Callable[[], Any]
_VARIANCES = [0.5, 1.0, 2.0, 5.0]


def _null_sample(
    rows: int, y_columns: int, x_columns: int = 1, seed: int = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    y = rng.normal(size=(rows, y_columns))
    index = y.sum(axis=1, keepdims=True) / np.sqrt(y_columns)
    return np.sin(index) + 0.5 * rng.normal(size=(rows, x_columns)), index**2 + rng.normal(size=(rows, 1)), y


def test(who: str, rows: int, y_columns: int = 1, x_columns: int = 1, seed: int = 0) -> Call:
    x, z, y = _null_sample(rows, y_columns, x_columns, seed)
    if who == "ours":
        from ci_measures import ci_test

        return lambda: ci_test(x, z, y)
    if who == "kci":
        from causallearn.utils.KCI.KCI import KCI_CInd

        return lambda: KCI_CInd().compute_pvalue(x, z, y)
    if who == "rcit":
        from causallearn.utils.RCIT.RCIT import RCIT

        return lambda: RCIT().compute_pvalue(x, z, y)
    from causalts import ci_tests

    given = list(range(2, 2 + y_columns))
    return lambda: getattr(ci_tests, who.removeprefix("causalts:"))(np.hstack([x, z, y]))(0, 1, given)


def levels(who: str, rows: int, levels: int) -> Call:
    """Y is one category, and each of its levels has an effect on both sides."""
    from ci_measures import ci_test

    rng = np.random.default_rng(0)
    codes = rng.integers(levels, size=rows)
    x, z = rng.normal(size=(2, levels))[:, codes] + rng.normal(size=(2, rows))
    labels = np.char.add("level ", codes.astype(str))
    return lambda: ci_test(x, z, labels)


def _boosted_gcm(target: np.ndarray, table: np.ndarray, column: int) -> float:
    """Return the p-value of the generalised covariance measure, with LightGBM cross-fitted in five folds."""
    from lightgbm import LGBMRegressor
    from scipy.special import ndtr
    from sklearn.model_selection import cross_val_predict

    others, model = np.delete(table, column, axis=1), LGBMRegressor(verbose=-1, n_jobs=0)
    products = np.prod([side - cross_val_predict(model, others, side) for side in (target, table[:, column])], axis=0)
    return float(2 * ndtr(-abs(products.mean()) / products.std() * len(products) ** 0.5))


def screen(who: str, rows: int, columns: int) -> Call:
    """Neighbouring columns have a correlation of 0.6, and every sixteenth one adds a curve to the target."""
    from scipy.signal import lfilter

    rng = np.random.default_rng(0)
    table = lfilter([0.8], [1, -0.6], rng.normal(size=(rows, columns)))
    target = (np.tanh(table) / 3 + np.cos(1.5 * table) / 2)[:, 8::16].sum(axis=1) + rng.normal(size=rows)
    if who == "lightgbm":
        return lambda: [_boosted_gcm(target, table, column) for column in range(columns)]
    import ci_measures

    return lambda: ci_measures.screen(target, table, progress=False)


def parquet(who: str, rows: int) -> Call:
    """The command, from reading the file to printing the result."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    from ci_measures.cli import testing as command

    folder = tempfile.TemporaryDirectory()
    pq.write_table(pa.table([v.ravel() for v in _null_sample(rows, 1)], list("xzy")), f"{folder.name}/rows.parquet")
    return lambda: command.run([f"{folder.name}/rows.parquet", "--x=x", "--z=z", "--given=y"])


def splitkci(who: str, rows: int, split: float) -> Call:
    """Ours and the authors' `splitkci` package, with the same kernels to choose from."""
    x, z, y = _null_sample(rows, 1)
    if who == "ours":
        from ci_measures import ci_test, kernels, regression

        on_x, *on_y = (kernels.Gaussian(np.sqrt(variance / 2)) for variance in (1.0, *_VARIANCES))
        settings: dict[str, Any] = {"kernel_x": on_x, "kernel_z": on_x, "regressor": regression.LeaveOneOut(on_y)}
        return lambda: ci_test(x, z, y, method="splitkci", split=split, split_z=True, reuse_kernel_y=True, **settings)
    import torch
    from splitkci.dependence_measures import KCIMeasure

    tensors, grid = [torch.tensor(v, dtype=torch.float32) for v in (x, z, y)], {"sigma2": torch.tensor(_VARIANCES)}

    def call() -> Any:
        measure = KCIMeasure(*["gaussian"] * 4, *({"sigma2": 1.0} for _ in range(4)), False, True, True)
        return measure.test(*tensors, param_dict_ca=grid, param_dict_cb=grid, train_test_split=split)

    return call


def simulation(who: str, tests: int, rows: int, options: str) -> Call:
    """The p-values of SplitKCI on many samples: as one batched call, or in a loop over `ci_test`."""
    import ci_measures as cim

    kernel = cim.kernels.Gaussian(1.0)
    fixed = {"split": 0.5, "kernel_x": kernel, "kernel_z": kernel, "kernel_y": kernel, "ridge": 1e-3}
    choices: dict[str, dict[str, Any]] = {"fixed": fixed, "halves": {"split": 0.5}, "defaults": {}}
    settings, samples = choices[options], [_null_sample(rows, 1, seed=seed) for seed in range(tests)]
    if who == "loop":
        return lambda: [
            cim.ci_test(*sample, method="splitkci", seed=seed, **settings).pvalue for seed, sample in enumerate(samples)
        ]
    import jax

    batched = jax.jit(jax.vmap(cim.methods.SplitKci(**settings)))
    keys, arrays = jax.random.split(jax.random.key(0), tests), list(map(np.stack, zip(*samples, strict=True)))
    return lambda: np.asarray(batched(keys, *arrays).pvalue)


def _dense_circe(kernel: Any, fit_z: np.ndarray, fit_y: np.ndarray, ridge: float) -> tuple[Callable[..., Any], Any]:
    """The published algorithm: two M × M matrices made once, and batch × M × M products at each step."""
    import jax.numpy as jnp

    from ci_measures.estimators import Gram, Pairing, kernel_gram

    inverse = np.linalg.inv(kernel(fit_y) + len(fit_y) * ridge * np.eye(len(fit_y))).astype(np.float32)
    stored = tuple(map(jnp.asarray, (fit_z, fit_y, inverse, inverse @ kernel(fit_z).astype(np.float32) @ inverse)))

    def value(x: Any, stored: Any, z: Any, y: Any) -> Any:
        fit_z, fit_y, first, second = stored
        along_y = kernel(y, fit_y)
        cross = along_y @ first @ kernel(fit_z, z)
        residuals = kernel(z) - cross - cross.T + along_y @ second @ along_y.T
        return Pairing.from_gram(Gram.from_matrix(kernel(y) * residuals))(kernel_gram(kernel, x))

    return value, stored


def penalty(who: str, batch: int, fit_rows: int, y_columns: int = 1, x_columns: int = 1) -> Call:
    import jax

    from ci_measures import Circe, kernels

    x, z, y = _null_sample(fit_rows + batch, y_columns, x_columns)
    kernel, ridge = kernels.Gaussian(np.sqrt(y_columns)), 1e-4
    value: Callable[..., Any]
    if who == "ours":
        fitted = Circe.fit(z=z[batch:], y=y[batch:], kernel_x=kernel, kernel_y=kernel, kernel_z=kernel, ridge=ridge)
        value = lambda x, fitted, z, y: fitted(x, z=z, y=y)  # noqa: E731
    else:
        value, fitted = _dense_circe(kernel, z[batch:], y[batch:], ridge)
    step, arrays = jax.jit(jax.value_and_grad(value)), [jax.numpy.asarray(v[:batch]) for v in (x, z, y)]
    return lambda: jax.block_until_ready(step(arrays[0], fitted, *arrays[1:]))


def constraint(who: str, batch: int, fit_rows: int) -> Call:
    """The value and gradient at each one's defaults; the constraint's includes the step of its state."""
    import jax

    from ci_measures import Circe, CirceConstraint

    x, z, y = _null_sample(fit_rows + batch, 1)
    arrays = [jax.numpy.asarray(v[:batch]) for v in (x, z, y)]
    if who == "circe":
        fitted = Circe.fit(z=z[batch:], y=y[batch:])
        penalised = jax.jit(jax.value_and_grad(lambda x, z, y, fitted: fitted(x, z=z, y=y)))
        return lambda: jax.block_until_ready(penalised(*arrays, fitted))
    ours = CirceConstraint.fit(z=z[batch:], y=y[batch:])
    state = ours.init(x)
    step = jax.jit(jax.value_and_grad(lambda x, z, y, ours, state: ours(x, state, z=z, y=y), has_aux=True))
    return lambda: jax.block_until_ready(step(*arrays, ours, state))


def fit(who: str, fit_rows: int) -> Call:
    from ci_measures import Circe

    _, z, y = _null_sample(fit_rows, 1)
    return lambda: Circe.fit(z=z, y=y)


def _pytorch_steps(batch: int, steps: int) -> Call:
    import torch
    from torch import nn

    layers = [nn.Conv2d(1, 16, 3, 2, 1), nn.LeakyReLU()]
    for channels in (16, 32):
        layers += [nn.Conv2d(channels, 2 * channels, 3, 2, 1), nn.LeakyReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(
        *layers, nn.Flatten(), nn.Linear(256, 128), nn.LeakyReLU(), nn.Linear(128, 64), nn.Linear(64, 1)
    )
    optimizer, images, target = (
        torch.optim.AdamW(model.parameters()),
        torch.randn(batch, 1, 64, 64).sign(),
        torch.rand(batch, 1),
    )

    def advance() -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(images), target).backward()
            optimizer.step()

    return advance


def step(who: str, batch: int, steps: int) -> Call:
    """Several steps a call, as in training. Ours includes drawing the batch; PyTorch's is handed one."""
    if who == "pytorch":
        return _pytorch_steps(batch, steps)
    import jax

    from ci_measures.runs import configured_task, regularizer
    from ci_measures.training import default_config, loop, models, optimizers

    config = default_config()
    config.batch_size, config.task.eval_size = batch, 32
    if who != "constraint":
        name = {"unpenalised": "none", "circe": "plain_circe", "normalised": "normalized_circe"}[who]
        config.regularizer.update(name=name, gamma=100.0)
    task = configured_task.build_task(config)
    model = models.build("convnet", {}, task.input_shape, task.outputs, config.seed)
    optimizer = optimizers.AdamW(optimizers.Schedule.over(config.steps), np.float32(config.optimizer.weight_decay))
    parts = regularizer.fit(config.regularizer, task), optimizer
    _, state, advance = loop.set_up(task, model, *parts, steps=config.steps, batch_size=batch)
    return lambda: jax.block_until_ready(advance(state, 0, steps))


_CASES = test, levels, screen, parquet, splitkci, simulation, penalty, constraint, fit, step
CASES: dict[str, Callable[..., Call]] = {case.__name__: case for case in _CASES}
