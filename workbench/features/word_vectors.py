"""Pretrained word vectors of class names, which initialize the label embeddings."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from workbench.common.cache import ArrayCache, CacheEntry
from workbench.common.errors import WorkbenchError
from workbench.common.fingerprints import compute_fingerprint
from workbench.common.hub import PretrainedModel, convert_loading_errors, resolve_model
from workbench.common.ragged import Array
from workbench.data.vocabulary import normalize_spelling


def load_word_vectors(
    source: str,
    names: Sequence[str],
    width: int,
    revision: str | None = None,
    average_words: bool = False,
) -> Tensor:
    """Load a vector for each class name, through the disk cache.

    Args:
        source: A GloVe text file, or the hub name or directory of a text encoder.
        names: The C class names.
        width: The width of the result. Vectors of another width are replaced by their principal
            components.
        revision: The revision of `source`, if the run has stored one.
        average_words: Represent a name that a GloVe file lacks by the mean of its words, as
            PE-Net does for predicates, instead of by its longest word.

    Returns:
        (C, width) float32. Entries that `source` does not determine are standard normal noise.
    """
    names = [normalize_spelling(name) for name in names]
    model = resolve_model(source, revision)
    cache = ArrayCache("words", model.cache_key)
    keys = [compute_fingerprint(names, "mean") if average_words else compute_fingerprint(names)]

    def compute_entries(indices: list[int]) -> list[CacheEntry]:
        if Path(source).is_file():
            return [_read_glove(source, names, average_words)]
        return [_encode_names(model, names)]

    cache.store_missing_entries(keys, compute_entries)
    vectors = torch.tensor(cache.read_entries(keys, compute_entries)[0]["vectors"])
    is_known = vectors.isfinite().all(1)
    result = torch.randn(len(names), width)
    if vectors.shape[1] == width:
        result[is_known] = vectors[is_known]
    elif is_known.sum() > 1:
        centered = vectors[is_known] - vectors[is_known].mean(0)
        left_vectors, singular_values, _ = torch.linalg.svd(centered, full_matrices=False)
        components = (left_vectors * singular_values)[:, :width]
        result[is_known, : components.shape[1]] = components / components.std()
    return result


def _read_glove(path: str, names: Sequence[str], average_words: bool) -> CacheEntry:
    """Read the vector of each name, or else of its fallback words. If all are absent, it is NaN."""
    fallbacks = [
        name.split() if average_words else [max(name.split(), key=len, default="")]
        for name in names
    ]
    requested_words = {*names, *(word for words in fallbacks for word in words)}
    word_vectors: dict[str, Array] = {}
    try:
        with open(path, encoding="utf-8-sig") as lines:
            for line in lines:
                word, _, numbers = line.replace("\t", " ", 1).partition(" ")
                # A later line with the same first word may be a token that contains spaces.
                if (word := word.casefold()) in requested_words and word not in word_vectors:
                    word_vectors[word] = np.array(numbers.split(), np.float32)
        if not word_vectors:
            raise ValueError("it has none of the class names")
        unknown = np.full_like(next(iter(word_vectors.values())), np.nan)
        rows = []
        for name, words in zip(names, fallbacks, strict=True):
            found = [word_vectors[word] for word in words if word in word_vectors]
            rows.append(word_vectors.get(name, np.mean(found or [unknown], axis=0)))
        return {"vectors": np.stack(rows)}
    except ValueError as error:
        raise WorkbenchError(f"Cannot read {path} as GloVe text: {error}.") from None


@torch.no_grad()
def _encode_names(model: PretrainedModel, names: Sequence[str]) -> CacheEntry:
    """Return the mean of the token states of each name."""
    # Not every model is a text encoder. Loading may draw random numbers, and a cache hit does not.
    with convert_loading_errors(model.name), torch.random.fork_rng([]):
        tokenizer, encoder = map(model.load_transformers_class, ("AutoTokenizer", "AutoModel"))
        tokens = tokenizer([*names], padding=True, return_tensors="pt")
        states = encoder(**tokens).last_hidden_state
    mask = tokens["attention_mask"][..., None]
    return {"vectors": ((states * mask).sum(1) / mask.sum(1)).float().numpy()}
