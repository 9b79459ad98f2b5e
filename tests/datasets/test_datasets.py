import colorsys
import gzip
import hashlib

import h5py
import jax
import numpy as np
import pytest

from ci_measures.datasets import fashion, rat, sprites
from ci_measures.datasets.batch import Batch, Rows
from ci_measures.datasets.counterfactual import Counterfactual
from ci_measures.datasets.dsprites import DSprites, outcomes


@pytest.fixture(scope="module")
def small():
    """One square at every position, in the real data set's layout."""
    x, y = (grid.ravel() / 31 for grid in np.indices((32, 32)))
    ones = np.ones(1024)
    images = np.asarray(jax.jit(sprites.render)(np.zeros(1024, int), ones / 2, 0 * ones, x, y), np.uint8)
    return images, np.column_stack([ones, ones, ones / 2, 0 * ones, x, y])


def write_hdf5(path, images, values):
    with h5py.File(path, "w") as file:
        file["imgs"], file["latents/values"] = images, values


def test_the_renderer_matches_the_real_sprites(shared):
    with np.load(shared("data/dsprites/dsprites_subset.npz")) as file:
        real, values = file["imgs"][::5] > 0, file["latents_values"][::5]
    shapes = values[:, 0].astype(int) - 1
    drawn = np.asarray(jax.jit(sprites.render)(shapes, *values[:, 1:].T))
    overlap = (drawn & real).sum(axis=(1, 2)) / (drawn | real).sum(axis=(1, 2))
    assert min(overlap[shapes == shape].mean() for shape in range(3)) > 0.95


@pytest.mark.parametrize("stored", [False, True])
def test_images_follow_the_law(stored, small, tmp_path):
    np.savez(tmp_path / "sprites.npz", imgs=small[0], latents_values=small[1])
    source = sprites.Stored.from_images(*sprites.read(tmp_path / "sprites.npz")) if stored else sprites.Rendered()
    batch = jax.device_get(
        jax.jit(lambda key: DSprites.from_law("nonlinear", source).sample(key, 1500))(jax.random.key(0))
    )
    assert set(np.unique(batch.inputs)) == {-1, 1}
    mass = (batch.inputs[..., 0] > 0) / (batch.inputs > 0).sum(axis=(1, 2))[..., None].clip(1)
    row, column = (mass.sum(axis=axis) @ np.arange(64) for axis in (2, 1))
    assert np.median(abs(column - 15.5 - 32 * (batch.y + batch.z**2 / 31)[:, 0])) < 0.5
    assert np.std(row - 32 * batch.y[:, 0]) == pytest.approx(4, abs=0.3)


def test_each_dsprites_law_relates_the_positions_as_the_paper_does():
    x, y, z, weights = outcomes("linear")
    assert weights[x == y + 1][0] / weights[x == y][0] == pytest.approx(0.3173, abs=1e-4)
    x, y, z, _ = outcomes("nonlinear")
    assert np.allclose(x, y + z**2) and x.max() == 31 and abs(np.corrcoef(x, z)[0, 1]) < 1e-9


def test_the_real_loader_verifies_and_reads_a_manual_copy(small, tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    builder = tfds.builder_cls("dsprites")
    ((url, info),) = builder.url_infos.items()
    path = tmp_path / "downloads" / "manual" / info.filename
    path.parent.mkdir(parents=True)
    write_hdf5(path, *small)
    with pytest.raises(ValueError, match="checksum"):
        sprites.download(str(tmp_path))
    checksum = hashlib.sha256(path.read_bytes()).hexdigest()
    patched = type(info)(size=tfds.core.utils.Size(path.stat().st_size), checksum=checksum, filename=info.filename)
    monkeypatch.setitem(builder.url_infos, url, patched)
    bits, positions = sprites.read(sprites.download(str(tmp_path)))
    assert (np.unpackbits(bits, axis=2) == small[0]).all() and positions.max() == 31


@pytest.mark.parametrize(("z_columns", "y_columns"), [(1, 1), (20, 2), (2, 20)])
def test_vcf_is_the_variance_that_z_causes(z_columns, y_columns):
    law, key = Counterfactual(z_columns, y_columns), jax.random.key(0)
    assert jax.eval_shape(lambda: law.sample(key, 8)).inputs.shape == (8, 1 + y_columns + z_columns)
    assert law.vcf(lambda inputs: inputs[:, 1], key) < 1e-10
    assert law.vcf(lambda inputs: 3 * inputs[:, -1], key) == pytest.approx(9, rel=0.05)


def test_a_batch_of_rows_has_no_repeats_and_reaches_every_row():
    rows = Rows(Batch(*[jax.numpy.arange(50)] * 4))
    batches = jax.vmap(lambda key: rows.sample(key, 16).target)(jax.random.split(jax.random.key(0), 400))
    assert all(len(set(batch)) == 16 for batch in batches.tolist())
    np.testing.assert_allclose(np.bincount(batches.ravel()), 400 * 16 / 50, rtol=0.3)


def test_the_rat_shares_noise_only_under_the_alternative(rng):
    recording = rat.simulate(40, seed=0)
    assert recording.pose.shape == (40, 4) and (abs(recording.pose[:, :2] - 0.5).max(axis=1) >= 0.25).all()
    assert np.std(recording.head - recording.other_head) == pytest.approx(0.1 * 2**0.5, rel=0.3)
    for dependent in (False, True):
        x, z, pose = recording.sample(rng, 40, dependent)
        assert x.shape == z.shape == (40, 100)
        rows = [recording.pose.tolist().index(row) for row in pose.tolist()]
        # Where neither rate is cut off at 0, z − x is the grid cells' alone, unless x has noise of its own.
        unshared = (z - x - recording.grid[rows] + 1)[(x > 0) & (z > 0)]
        assert unshared.std() == pytest.approx(0 if dependent else 0.1 * 2**0.5, rel=0.3)


def write_fashion(folder, rng):
    folder.mkdir(parents=True)
    images, labels = rng.integers(256, size=(2000, 28, 28), dtype=np.uint8), np.arange(2000, dtype=np.uint8) % 10
    for name, values in zip(fashion.FILES, (images[:50], labels[:50], images, labels), strict=True):
        header = np.array([2048 + values.ndim, *values.shape], ">u4")
        (folder / name).write_bytes(gzip.compress(header.tobytes() + values.tobytes(), 1))
    return images, labels


def test_fashion_images_are_tinted_by_a_hue_that_follows_the_class(tmp_path, rng):
    images, labels = write_fashion(tmp_path / "f", rng)
    train, test = fashion.read(str(tmp_path / "f"), "")
    assert len(test.labels) == 50
    for shortcut, near in ((0.9, 0.92), (0.0, 0.2)):
        batch = fashion.tinted(train, shortcut, rng)
        hue = np.arctan2(batch.z[:, 1], batch.z[:, 0]) / (2 * np.pi) % 1
        assert (abs((hue - labels / 10 + 0.5) % 1 - 0.5) < 0.1).mean() == pytest.approx(near, abs=0.03)
        corner = [colorsys.hsv_to_rgb(h, 1, image[:2, 2:4].mean() / 255) for h, image in zip(hue, images, strict=True)]
        np.testing.assert_allclose(batch.inputs[:, 0, 1], corner, atol=1e-4)
    path = tmp_path / "f" / fashion.FILES[2]
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(ValueError, match="damaged"):
        fashion.read(str(tmp_path / "f"), "")


def test_fashion_comes_through_tensorflow_datasets(tmp_path, rng, monkeypatch):
    import tensorflow_datasets as tfds

    folder = tmp_path / "downloads" / "manual"
    write_fashion(folder, rng)
    url_infos = tfds.builder_cls("fashion_mnist").url_infos
    for url, info in list(url_infos.items()):
        data = (folder / info.filename).read_bytes()
        patched = type(info)(tfds.core.utils.Size(len(data)), hashlib.sha256(data).hexdigest(), info.filename)
        monkeypatch.setitem(url_infos, url, patched)
    assert [len(part.labels) for part in fashion.read("", str(tmp_path))] == [2000, 50]
