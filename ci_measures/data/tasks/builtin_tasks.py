"""The built-in tasks. Each argument is the config's `seed`, or the field of `task` with that name."""

import dataclasses
import functools
from pathlib import Path

import jax
import numpy as np

from ci_measures.core.arrays import sample_indices
from ci_measures.data.tasks.task import Task, make_task
from ci_measures.datasets import dominoes as domino_images
from ci_measures.datasets import edos as edos_posts
from ci_measures.datasets import fashion as fashion_mnist
from ci_measures.datasets import sprites as sprite_images
from ci_measures.datasets.batch import Batch, Rows, Source
from ci_measures.datasets.counterfactual import Counterfactual
from ci_measures.datasets.dsprites import DSprites
from ci_measures.datasets.sprites import Rendered, Stored

_FASHION_VALIDATION_ROWS = 2000
_DATA_DIR = "~/.cache/ci-measures"  # for embeddings, unless task.data_dir names another


def _real_sprites(name: str, data_dir: str) -> tuple[np.ndarray, np.ndarray]:
    return sprite_images.read(sprite_images.download(data_dir) if name == "tfds" else name)


def dsprites(
    *, law: str, sprites: str, real_sprites: str, data_dir: str, holdout: int, eval_size: int, seed: int
) -> Task:
    training: Rendered | Stored
    held_out: Rendered | Stored
    if sprites == "rendered":
        training = held_out = Rendered()
        origin = "the built-in renderer"
    else:
        bits, positions = _real_sprites(sprites, data_dir)
        held = np.isin(np.arange(len(bits)), sample_indices(len(bits), len(bits) // 5))
        training, held_out = (Stored.from_images(bits[part], positions[part]) for part in (~held, held))
        place = "tensorflow-datasets" if sprites == "tfds" else sprites
        origin = f"{len(bits):,} real images ({place}) at {training.available.sum():,} of 1,024 positions"
    in_domain = DSprites.from_law(law, held_out)
    scored: dict[str, Source] = {"ood": DSprites.from_law("ood", held_out)}
    if real_sprites:
        scored["real_ood"] = DSprites.from_law("ood", Stored.from_images(*_real_sprites(real_sprites, data_dir)))
    return make_task(
        DSprites.from_law(law, training),
        validation=in_domain,
        test=in_domain,
        scored=scored,
        holdout=holdout,
        eval_size=eval_size,
        seed=seed,
        description=f"{law} dSprites, sprites from {origin}",
    )


def fashion(*, path: str, data_dir: str, shortcut: float, holdout: int, seed: int) -> Task:
    rng = np.random.default_rng(seed)
    training, held_out = fashion_mnist.read(path, data_dir)
    tinted = fashion_mnist.tinted(training, shortcut, rng)
    order = rng.permutation(len(tinted.target))
    validation, train = map(tinted.take, np.split(order, [min(_FASHION_VALIDATION_ROWS, len(order) // 5)]))
    splits = {
        "validation": validation,
        "test": fashion_mnist.tinted(held_out, shortcut, rng),
        "ood": fashion_mnist.tinted(held_out, 0.0, rng),
    }
    description = f"tinted Fashion-MNIST, the hue follows the class in {shortcut:.0%} of {len(train.y):,} images"
    return Task(
        Rows(train),
        train.take(np.arange(min(holdout, len(train.y)))),
        splits,
        description,
        y_labels=True,
        classes=fashion_mnist.CLASSES,
        z_names=("cos(hue)", "sin(hue)"),
        y_names=("class",),
        unseen=Rows(validation),
    )


def _two_by_two(sets: dict[str, Batch], description: str, z_name: str) -> Task:
    train, validation, test = (sets.pop(name) for name in ("train", "validation", "test"))
    task = make_task(train, validation=validation, test=test, scored=sets, z_labels=True, y_labels=True)
    return dataclasses.replace(task, description=description, z_names=(z_name,), y_names=("class",))


def dominoes(*, path: str, data_dir: str, seed: int) -> Task:
    photographs, _ = fashion_mnist.read(path, data_dir)
    sets = domino_images.sets(photographs, np.random.default_rng(seed))
    return _two_by_two(sets, "dominoes: a pullover or a coat, beside a sneaker or a bag", "bag")


def edos(*, path: str, data_dir: str, seed: int) -> Task:
    if not path:
        raise ValueError(f"task.path must be {edos_posts.FILE}, from github.com/rewire-online/edos, or its folder")
    sets = edos_posts.sets(Path(path), Path(data_dir or _DATA_DIR).expanduser(), np.random.default_rng(seed))
    return _two_by_two(sets, f"EDOS posts, embedded by {edos_posts.ENCODER}", "names women")


def counterfactual(*, z_columns: int, y_columns: int, holdout: int, eval_size: int, seed: int) -> Task:
    law = Counterfactual(z_columns, y_columns)
    description = f"counterfactual task, {z_columns} columns in Z and {y_columns} in Y"
    metrics = {"vcf": functools.partial(law.vcf, key=jax.random.key(seed))}
    return make_task(
        law, model_metrics=metrics, holdout=holdout, eval_size=eval_size, seed=seed, description=description
    )


BY_NAME = {task.__name__: task for task in (dsprites, fashion, dominoes, edos, counterfactual)}
