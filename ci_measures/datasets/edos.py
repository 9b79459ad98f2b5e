"""EDOS: tell whether a post is sexist, although in training nearly all sexist posts, and few others, name women.

EDOS is by Kirk, Yin, Vidgen and Röttger (SemEval 2023, task 10), under CC0. Many of its posts are offensive, so no
message quotes one.
"""

import hashlib
import json
import logging
from pathlib import Path

import numpy as np
import pandas as pd

from ci_measures.datasets import cells
from ci_measures.datasets.batch import Batch
from ci_measures.system.files import replacing
from ci_measures.system.optional import require

FILE = "edos_labelled_aggregated.csv"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# Together the sets use nearly all of the 2,732 sexist posts that name women.
SIZES = {
    "train": (1250, 94),
    "validation": (250, 19),
    "test": (400, 30),
    "ood_validation": (200, 200),
    "ood": (600, 600),
}
_NAMES_WOMEN = r"\b(?:wom[ae]n|girls?|females?|lady|ladies)\b"
_POSTS_AT_ONCE = 32


def read(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the posts, and the cell of each, 2·Y + Z. `path` is the data set's file or its folder."""
    path = path / FILE if path.is_dir() else path
    table = pd.read_csv(path, dtype=str, keep_default_na=False)
    if "text" not in table or set(table.get("label_sexist", ())) != {"sexist", "not sexist"}:
        raise ValueError(f"{path} does not have the columns text and label_sexist, as {FILE} does")
    y, z = table["label_sexist"] == "sexist", table["text"].str.contains(_NAMES_WOMEN, case=False)
    return table["text"].to_numpy(object), (2 * y + z).to_numpy(int)


def embed(posts: list[str]) -> np.ndarray:
    """Return the encoder's sentence embeddings: the mean over a post's tokens, at unit length."""
    torch, transformers = require("torch", extra="text"), require("transformers", extra="text")
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    encoder = transformers.AutoModel.from_pretrained(ENCODER).eval()
    order = np.argsort([len(tokens) for tokens in tokenizer(posts)["input_ids"]])  # so that batches need little padding
    embeddings = np.empty((len(posts), encoder.config.hidden_size), np.float32)
    for rows in np.array_split(order, -(-len(posts) // _POSTS_AT_ONCE)):
        tokens = tokenizer([posts[row] for row in rows], padding=True, truncation=True, return_tensors="pt")
        with torch.inference_mode():
            embeddings[rows] = (encoder(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(dim=1)
    return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)


def _cached_embeddings(posts: list[str], cache: Path) -> np.ndarray:
    path = cache / f"edos-{hashlib.sha256(json.dumps([ENCODER, posts]).encode()).hexdigest()[:16]}.npy"
    if not path.exists():
        logging.getLogger(__name__).warning("Embedding %d posts, once, into %s", len(posts), path)
        cache.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            np.save(scratch, embed(posts))
    return np.load(path)


def sets(path: Path, cache: Path, rng: np.random.Generator) -> dict[str, Batch]:
    """Return sets of standardised embeddings. Y is `label_sexist`, and Z is whether the post names women."""
    posts, cell = read(path)
    y, z = cells.labels(SIZES, rng)
    # Every seed deals the same posts into its sets, so that they are embedded once.
    used = cells.deal(np.sort(2 * y + z), cell, np.random.default_rng(0), "posts")
    embeddings = _cached_embeddings(posts[used].tolist(), cache)
    return cells.sets(embeddings[cells.deal(2 * y + z, cell[used], rng, "posts")], y, z, SIZES)
