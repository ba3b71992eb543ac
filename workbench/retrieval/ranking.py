"""Retrieval metrics: the rank of each caption's image in a gallery."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from workbench.common.fingerprints import compute_fingerprint
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.retrieval.encoder import GraphEncoder

GALLERY_SIZES = (1000, 5000)
RETRIEVAL_METRICS = ("R@20", "R@100", "Med")
TIE_TOLERANCE = 1e-6  # equal graphs differ by this much if their boxes are summed in another order
VALIDATION_GALLERY_SIZE = 1000


class CaptionImagePairs(NamedTuple):
    """Caption graphs and image graphs, where caption i describes image i."""

    captions: SceneGraphs
    images: SceneGraphs


@dataclass(frozen=True, eq=False)
class Ranks:
    """The result on one gallery. `Study.save` accepts it as it does `Scores`.

    Attributes:
        ranks: (queries,) 1-based rank of each query's image.
        about: The labels, such as "model", "method", "seed" and "images" (the gallery size).
        configuration: Everything except the seed that is known to determine the result. Only
            results with equal configurations may be averaged; see `group_seeds`.
    """

    ranks: Array
    about: dict[str, Any]
    configuration: dict[str, Any] = field(default_factory=dict)

    def __getitem__(self, metric: str) -> float:
        return self.metrics[metric]

    @property
    def warnings(self) -> list[str]:
        """The caveats of the relation model that predicted the graphs."""
        return self.about.get("warnings", [])

    @property
    def query_scores(self) -> Array:
        """(queries,) 100 for each query that counts toward R@20, and 0 for the others."""
        return 100.0 * (self.ranks <= 20)

    @property
    def fingerprint(self) -> str:
        """A hash of the ranks."""
        return compute_fingerprint(self.ranks)

    @property
    def metrics(self) -> dict[str, float]:
        """The recalls in percent, and the median rank."""
        recalls = {f"R@{k}": 100 * float(np.mean(self.ranks <= k)) for k in (20, 100)}
        return recalls | {"Med": float(np.median(self.ranks))}


def compute_target_ranks(similarities: Array, target_indices: Array) -> Array:
    """Compute the 1-based rank of each query's image. Ties count against the target.

    Args:
        similarities: (queries, images).
        target_indices: (queries,) column of each query's image.
    """
    target_similarities = np.take_along_axis(similarities, target_indices[:, None], 1)
    return similarities.shape[1] - (similarities < target_similarities - TIE_TOLERANCE).sum(1)


def rank_pairs(encoder: GraphEncoder, pairs: CaptionImagePairs) -> Array:
    """Rank each caption's image by the encoder alone, in time linear in the number of pairs.

    The pairs are divided into equal galleries of at most `VALIDATION_GALLERY_SIZE` images.
    """
    queries = encoder.encode_unit_vectors(pairs.captions, encoder.text)
    images = encoder.encode_unit_vectors(pairs.images, encoder.image)
    gallery_count = math.ceil(len(images) / VALIDATION_GALLERY_SIZE)
    ranks = np.empty(len(images), np.int64)
    for offset in range(gallery_count):
        rows = slice(offset, None, gallery_count)
        similarities = (queries[rows] @ images[rows].T).cpu().numpy()
        ranks[rows] = compute_target_ranks(similarities, np.arange(len(similarities)))
    return ranks


def select_galleries(image_ids: Array) -> list[Array]:
    """Return the image indices of a gallery of each of `GALLERY_SIZES`, or of all images if fewer.

    The selection is pseudo-random, and depends only on the ids.
    """
    order = np.argsort([compute_fingerprint("gallery", image_id) for image_id in image_ids])
    sizes = sorted({min(size, len(image_ids)) for size in GALLERY_SIZES})
    return [order[:size] for size in sizes]
