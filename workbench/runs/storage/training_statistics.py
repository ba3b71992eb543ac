"""The triplets, images and predicate counts of a model's training, stored with its weights."""

import zlib
from dataclasses import dataclass, field, fields

import numpy as np
import torch

from workbench.common.ragged import Array, find_unique_rows
from workbench.common.weights import Weights
from workbench.data.graphs import SceneGraphs
from workbench.data.signatures import ImageSignatures
from workbench.data.vocabulary import Vocabulary

STATISTICS_PREFIX = "experience."
SIGNATURE_PREFIX = f"{STATISTICS_PREFIX}signatures."


@dataclass(frozen=True)
class TrainingStatistics:
    """The triplets and images of a model's training, and of the models that it started from.

    Attributes:
        triplets: (T, 3) subject class, object class and predicate. All others are zero-shot.
        images: (B,) `hash_images` of the training images.
        counts: The number of relations of each predicate. Format 1 did not store them.
        signatures: The content of the training images. Formats 1 and 2 did not store it.
        signed_images: The subset of `images` that `signatures` describes.
    """

    triplets: Array
    images: Array
    counts: Array | None = None
    signatures: ImageSignatures | None = None
    signed_images: Array = field(default_factory=lambda: np.zeros(0, np.int64))

    @classmethod
    def from_graphs_unsigned(
        cls, graphs: SceneGraphs, counts: Array | None = None
    ) -> "TrainingStatistics":
        """Record the triplets and hashes of `graphs`, without signatures."""
        return cls(find_unique_rows(graphs.triplets), np.unique(hash_images(graphs)), counts)

    @classmethod
    def from_graphs(cls, graphs: SceneGraphs, vocabulary: Vocabulary) -> "TrainingStatistics":
        """Record a training on `graphs`, whose labels index `vocabulary`."""
        counts = np.bincount(graphs.relations[:, 2], minlength=len(vocabulary.predicates))
        hashes = np.unique(hash_images(graphs))
        signatures = ImageSignatures.from_graphs(graphs, vocabulary)
        return cls(find_unique_rows(graphs.triplets), hashes, counts, signatures, hashes)

    @classmethod
    def pop_from_weights(cls, weights: Weights) -> "TrainingStatistics | None":
        """Remove the statistics from `weights` and return them. An SGB checkpoint has none."""

        def pop_arrays(prefix: str) -> dict[str, Array]:
            names = [name for name in weights if name.startswith(prefix)]
            return {name.removeprefix(prefix): weights.pop(name).numpy().copy() for name in names}

        columns = pop_arrays(SIGNATURE_PREFIX)  # first, since the other prefix includes this one
        arrays = pop_arrays(STATISTICS_PREFIX)
        if not arrays.keys() >= {"triplets", "images"}:
            return None
        if not columns:
            return cls(arrays["triplets"], arrays["images"], arrays.get("counts"))
        signed_images = columns.pop("images")
        return cls(**arrays, signatures=ImageSignatures(**columns), signed_images=signed_images)

    def __or__(self, other: "TrainingStatistics") -> "TrainingStatistics":
        """Return the union, with the counts of `self`: a model's bias is from its last training."""
        return TrainingStatistics(
            find_unique_rows(np.concatenate([self.triplets, other.triplets])),
            np.union1d(self.images, other.images),
            self.counts,
            _merge_signatures(self.signatures, other.signatures),
            np.union1d(self.signed_images, other.signed_images),
        )

    @property
    def unsigned_images(self) -> Array:
        """The hashes of the training images that have no signature."""
        return np.setdiff1d(self.images, self.signed_images)

    def to_tensors(self) -> Weights:
        """Return the statistics as tensors, under the keys of weights.safetensors."""
        arrays = {
            STATISTICS_PREFIX + name: getattr(self, name)
            for name in ("triplets", "images", "counts")
        }
        if self.signatures:
            arrays[f"{SIGNATURE_PREFIX}images"] = self.signed_images
            for column in fields(self.signatures):
                arrays[SIGNATURE_PREFIX + column.name] = getattr(self.signatures, column.name)
        return {name: torch.tensor(array) for name, array in arrays.items() if array is not None}

    def contains_images(self, graphs: SceneGraphs) -> Array:
        """Return (B,) bool: whether each image was trained on, with exactly this id and boxes."""
        return np.isin(hash_images(graphs), self.images)


def hash_images(graphs: SceneGraphs) -> Array:
    """Return a (B,) int64 hash of each image's id and boxes. Ids alone repeat across datasets."""
    box_sums = graphs.boxes.round().sum(1)
    coordinate_sums = np.bincount(graphs.box_image_indices, box_sums, len(graphs))
    id_hashes = np.array([zlib.crc32(name.encode()) for name in graphs.ids], np.int64)
    return (coordinate_sums.astype(np.int64) << 32) + id_hashes


def _merge_signatures(*parts: ImageSignatures | None) -> ImageSignatures | None:
    """Concatenate signatures without duplicates, which would be mistaken for box templates."""
    if not (non_empty_parts := [part for part in parts if part]):
        return None
    merged = ImageSignatures.concat(non_empty_parts)
    keys = [merged.id_hashes, merged.photo_hashes, merged.hash_annotations().view(np.int64)]
    key_rows: Array = np.column_stack(keys)
    _, first_indices = np.unique(key_rows, axis=0, return_index=True)
    first_indices.sort()
    return merged[first_indices]
