"""Image signatures: the content by which an image is recognized under any id."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields

import numpy as np

from workbench.common import ragged
from workbench.common.fingerprints import compute_file_digest
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.data.images.files import LazyImage, PhotoFile
from workbench.data.vocabulary import Vocabulary, normalize_spelling


@dataclass(frozen=True, eq=False)
class ImageSignatures:
    """The ids, file digests and labeled boxes of B images with N boxes in total.

    Runs store these arrays under their field names.

    Attributes:
        id_hashes: (B,) int64 hash of each id.
        file_sizes: (B,) int64 bytes of each image file; see `get_file_sizes`.
        photo_hashes: (B,) int64 hash of each image file's bytes; 0 if it was not read.
        sizes: (B, 2) float32 width and height in pixels; 0 where unknown.
        box_counts: (B,) int64 number of boxes in each image.
        boxes: (N, 4) float32 x1, y1, x2, y2 in pixels.
        class_hashes: (N,) int32 hash of each box's class name, independent of the vocabulary.
    """

    id_hashes: Array
    file_sizes: Array
    photo_hashes: Array
    sizes: Array
    box_counts: Array
    boxes: Array
    class_hashes: Array

    @classmethod
    def from_graphs(
        cls, graphs: SceneGraphs, vocabulary: Vocabulary, candidate_sizes: Array | None = None
    ) -> "ImageSignatures":
        """Compute the signatures of `graphs`, whose labels index `vocabulary`.

        Args:
            graphs: The images. A box that is repeated with the same class is kept once.
            vocabulary: The class names.
            candidate_sizes: If given, only image files with one of these byte counts are read,
                since no other file can be equal to a candidate.
        """
        name_hashes = _hash_strings(map(normalize_spelling, vocabulary.classes)).astype(np.int32)
        class_hashes = name_hashes[graphs.labels]
        box_hashes = hash_rows(graphs.boxes, class_hashes, graphs.box_image_indices)
        _, unique_rows = np.unique(box_hashes, return_index=True)
        rows = np.sort(unique_rows)
        file_sizes = get_file_sizes(graphs)
        file_hashes = np.zeros(len(graphs), np.int64)
        is_read = file_sizes > 0
        if candidate_sizes is not None:
            is_read &= np.isin(file_sizes, candidate_sizes)
        file_hashes[is_read] = _hash_strings(map(_compute_image_digest, graphs.images[is_read]))
        return cls(
            id_hashes=_hash_strings(graphs.ids),
            file_sizes=file_sizes,
            photo_hashes=file_hashes,
            sizes=graphs.sizes,
            box_counts=np.bincount(graphs.box_image_indices[rows], minlength=len(graphs)),
            boxes=graphs.boxes[rows],
            class_hashes=class_hashes[rows],
        )

    @classmethod
    def concat(cls, parts: Sequence["ImageSignatures"]) -> "ImageSignatures":
        """Concatenate the images of `parts`."""
        columns = {
            field.name: np.concatenate([getattr(part, field.name) for part in parts])
            for field in fields(cls)
        }
        return cls(**columns)

    def __len__(self) -> int:
        return len(self.id_hashes)

    def __getitem__(self, image_indices: Array) -> "ImageSignatures":
        """Select images by an index array or a mask."""
        rows = self.get_box_rows(image_indices)
        return ImageSignatures(
            id_hashes=self.id_hashes[image_indices],
            file_sizes=self.file_sizes[image_indices],
            photo_hashes=self.photo_hashes[image_indices],
            sizes=self.sizes[image_indices],
            box_counts=self.box_counts[image_indices],
            boxes=self.boxes[rows],
            class_hashes=self.class_hashes[rows],
        )

    @property
    def box_image_indices(self) -> Array:
        """(N,) index of each box's image."""
        return ragged.compute_group_indices(self.box_counts)

    def get_box_rows(self, image_indices: Array) -> Array:
        """Return the rows of `boxes` that belong to the given images, grouped by image."""
        offsets = ragged.compute_offsets(self.box_counts)
        return ragged.concatenate_ranges(offsets[image_indices], self.box_counts[image_indices])

    def hash_annotations(self) -> Array:
        """Return a (B,) uint64 hash of each image's labeled boxes, independent of their order."""
        hashes = np.zeros(len(self), np.uint64)
        np.add.at(hashes, self.box_image_indices, hash_rows(self.boxes, self.class_hashes))
        return hashes


def get_file_sizes(graphs: SceneGraphs) -> Array:
    """Return the (B,) file sizes in bytes: 0 without a readable file, 1 for an image in memory."""
    file_sizes = graphs.has_image.astype(np.int64)
    for index, image in enumerate(graphs.images):
        if isinstance(image, PhotoFile):
            is_readable = os.access(image.path, os.R_OK)
            file_sizes[index] = os.path.getsize(image.path) if is_readable else 0
    return file_sizes


def hash_rows(boxes: Array, *columns: Array) -> Array:
    """Hash each row of (N, 4) float32 `boxes` and (N,) integer `columns` to a uint64."""
    hashes = np.zeros(len(boxes), np.uint64)
    packed_corners = np.ascontiguousarray(boxes).view(np.uint64)
    for column in (*packed_corners.T, *columns):
        hashes = (hashes + column.astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
    return hashes


def _hash_strings(strings: Iterable[str]) -> Array:
    encoded = (text.encode(errors="surrogatepass") for text in strings)
    digests = b"".join(hashlib.blake2b(data, digest_size=8).digest() for data in encoded)
    return np.frombuffer(digests, "<i8").copy()


def _compute_image_digest(image: LazyImage) -> str:
    """Return a digest that, unlike a file's signature, does not depend on the read options."""
    if isinstance(image, PhotoFile):
        return compute_file_digest(image.path)
    return image.compute_signature()
