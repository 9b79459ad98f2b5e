"""The built-in tasks, from a config."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ci_measures._arrays import sample_indices
from ci_measures.datasets import dominoes as domino_images
from ci_measures.datasets import edos as edos_posts
from ci_measures.datasets import fashion as fashion_mnist
from ci_measures.datasets import sprites
from ci_measures.datasets.batch import Batch, Rows, Source
from ci_measures.datasets.counterfactual import Counterfactual
from ci_measures.datasets.dsprites import DSprites
from ci_measures.training.task import HOLDOUT, Data, Task, make_task

_FASHION_VALIDATION_ROWS = 2000
_DATA_DIR = "~/.cache/ci-measures"  # for embeddings, unless task.data_dir names another


def sized_by(config: Any, train: Data, **options: Any) -> Task:
    holdout = None if config.task.holdout == HOLDOUT else config.task.holdout  # by default arrays are fitted whole
    return make_task(train, holdout=holdout, eval_size=config.task.eval_size, seed=config.seed, **options)


def _real_sprites(name: str, data_dir: str) -> tuple[np.ndarray, np.ndarray]:
    return sprites.read(sprites.download(data_dir or None) if name == "tfds" else name)


def dsprites(config: Any) -> Task:
    task = config.task
    seen: sprites.Rendered | sprites.Stored
    unseen: sprites.Rendered | sprites.Stored
    if task.sprites == "rendered":
        seen = unseen = sprites.Rendered()
        origin = "the built-in renderer"
    else:
        bits, positions = _real_sprites(task.sprites, task.data_dir)
        held = np.isin(np.arange(len(bits)), sample_indices(len(bits), len(bits) // 5))
        seen, unseen = (sprites.Stored.from_images(bits[part], positions[part]) for part in (~held, held))
        place = "tensorflow-datasets" if task.sprites == "tfds" else task.sprites
        origin = f"{len(bits):,} real images ({place}) at {seen.available.sum():,} of 1,024 positions"
    in_domain = DSprites.from_law(task.law, unseen)
    scored: dict[str, Source] = {"ood": DSprites.from_law("ood", unseen)}
    if task.real_sprites:
        scored["real_ood"] = DSprites.from_law(
            "ood", sprites.Stored.from_images(*_real_sprites(task.real_sprites, task.data_dir))
        )
    train, description = DSprites.from_law(task.law, seen), f"{task.law} dSprites, sprites from {origin}"
    return sized_by(config, train, validation=in_domain, test=in_domain, scored=scored, description=description)


def fashion(config: Any) -> Task:
    task, rng = config.task, np.random.default_rng(config.seed)
    seen, unseen = fashion_mnist.read(fashion_mnist.locate(task.path, task.data_dir))
    tinted = fashion_mnist.tinted(seen, task.shortcut, rng)
    order = rng.permutation(len(tinted.target))
    validation, train = map(tinted.take, np.split(order, [min(_FASHION_VALIDATION_ROWS, len(order) // 5)]))
    splits = {
        "validation": validation,
        "test": fashion_mnist.tinted(unseen, task.shortcut, rng),
        "ood": fashion_mnist.tinted(unseen, 0.0, rng),
    }
    description = f"tinted Fashion-MNIST, the hue follows the class in {task.shortcut:.0%} of {len(train.y):,} images"
    return Task(
        Rows(train),
        train.take(np.arange(min(task.holdout, len(train.y)))),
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


def dominoes(config: Any) -> Task:
    photographs, _ = fashion_mnist.read(fashion_mnist.locate(config.task.path, config.task.data_dir))
    sets = domino_images.sets(photographs, np.random.default_rng(config.seed))
    return _two_by_two(sets, "dominoes: a pullover or a coat, beside a sneaker or a bag", "bag")


def edos(config: Any) -> Task:
    if not config.task.path:
        raise ValueError(f"task.path must be {edos_posts.FILE}, from github.com/rewire-online/edos, or its folder")
    cache = Path(config.task.data_dir or _DATA_DIR).expanduser()
    sets = edos_posts.sets(Path(config.task.path), cache, np.random.default_rng(config.seed))
    return _two_by_two(sets, f"EDOS posts, embedded by {edos_posts.ENCODER}", "names women")


def counterfactual(config: Any) -> Task:
    law = Counterfactual(config.task.z_columns, config.task.y_columns)
    description = f"counterfactual task, {law.z_columns} columns in Z and {law.y_columns} in Y"
    vcf = functools.partial(law.vcf, key=jax.random.key(config.seed))
    return sized_by(config, law, model_metrics={"vcf": vcf}, description=description)
