"""`SceneGraphs`, the container of ground-truth and predicted scene graphs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from workbench.common import ragged
from workbench.common.errors import WorkbenchError
from workbench.common.fingerprints import compute_fingerprint
from workbench.common.ragged import Array
from workbench.data.images.files import LazyImage, PhotoFile
from workbench.data.matching import normalize_id

MAX_BOX_COUNT = 1000  # per image; the number of pairs grows quadratically


@dataclass(frozen=True, eq=False, repr=False)
class SceneGraphs:
    """The scene graphs of B images, with N boxes and M relations in total.

    Boxes and relations are stored in flat arrays, grouped by image. Index it like an array of
    images: `graphs[3]` is a `SceneGraphs` with one image. Build one with `single`, `from_arrays`
    or `concat`. Inconsistent arrays raise a `WorkbenchError` that names the image.

    Attributes:
        ids: (B,) object array of image ids, as strings.
        images: (B,) object array of `LazyImage`; None where an image has no file.
        sizes: (B, 2) float32 width and height that the boxes refer to; 0 where unknown.
        box_counts: (B,) int64 number of boxes in each image.
        boxes: (N, 4) float32 x1, y1, x2, y2 in pixels, with both corners inside the box.
        labels: (N,) int64 class indices from 1; 0 where unknown.
        scores: (N,) float32 confidence in the box and its label; 1 for annotations.
        relations: (M, 3) int64 subject row and object row in `boxes`, and predicate index from 1.
    """

    ids: Array
    images: Array
    sizes: Array
    box_counts: Array
    boxes: Array
    labels: Array
    scores: Array
    relations: Array

    def __post_init__(self) -> None:
        self._validate_boxes()
        self._validate_relations()

    def _validate_boxes(self) -> None:
        boxes = self.boxes
        if not len(boxes) == len(self.labels) == len(self.scores) == self.box_counts.sum():
            raise WorkbenchError(
                f"Every box needs one label and one score: got {len(boxes)} boxes, "
                f"{len(self.labels)} labels and {len(self.scores)} scores."
            )
        image_indices = self.box_image_indices
        self._reject_images(
            np.flatnonzero(self.box_counts > MAX_BOX_COUNT),
            f"has more than the limit of {MAX_BOX_COUNT:,} boxes",
        )
        non_finite_rows = np.flatnonzero(~np.isfinite(boxes)) // 4
        self._reject_images(image_indices[non_finite_rows], "has a box that is not finite")
        non_finite_sizes, _ = np.nonzero(~np.isfinite(self.sizes))
        self._reject_images(non_finite_sizes, "has no finite size")
        is_inverted = (boxes[:, 2] < boxes[:, 0]) | (boxes[:, 3] < boxes[:, 1])
        self._reject_images(
            image_indices[is_inverted], "has a box whose width or height is negative"
        )
        self._reject_images(image_indices[self.labels < 0], "has a negative label")

    def _validate_relations(self) -> None:
        pairs = self.relations[:, :2]
        if len(pairs) and any(rows.min() < 0 or rows.max() >= len(self.boxes) for rows in pairs.T):
            raise WorkbenchError(
                f"A relation refers to a box that does not exist. There are {len(self.boxes)} "
                "boxes, numbered from 0."
            )
        image_indices = self.relation_image_indices
        spans_images = image_indices != self.box_image_indices[pairs[:, 1]]
        self._reject_images(image_indices[spans_images], "has a relation with another image's box")
        is_unsorted = image_indices[1:] < image_indices[:-1]
        self._reject_images(
            image_indices[1:][is_unsorted], "has its relations after a later image's"
        )
        is_background = self.relations[:, 2] < 1
        self._reject_images(image_indices[is_background], "has a predicate below 1")

    def _reject_images(self, image_indices: Array, reason: str) -> None:
        """Raise an error that names the first of `image_indices`, unless there is none."""
        if len(image_indices):
            raise WorkbenchError(f"Image {self.ids[image_indices[0]]} {reason}.")

    @classmethod
    def from_arrays(
        cls,
        ids: Sequence[object] | Array,
        box_counts: ArrayLike,
        boxes: ArrayLike,
        labels: ArrayLike,
        relations: ArrayLike = (),
        *,
        scores: ArrayLike | None = None,
        sizes: ArrayLike | None = None,
        images: Sequence[LazyImage | None] | None = None,
    ) -> "SceneGraphs":
        """Build the graphs of many images from array-likes with the shapes of the attributes.

        `relations` refers to rows of `boxes`, counted across all images. By default, scores are
        1, sizes are unknown and the images have no files.
        """
        labels = np.asarray(labels, np.int64).reshape(-1)
        if scores is None:
            scores = np.ones(len(labels))
        if sizes is None:
            sizes = np.zeros((len(ids), 2))
        if images is None:
            images = [None] * len(ids)
        return cls(
            ids=np.array([str(image_id) for image_id in ids], object),
            images=np.array(images, object),
            sizes=np.asarray(sizes, np.float32).reshape(-1, 2),
            box_counts=np.asarray(box_counts, np.int64),
            boxes=_convert_to_matrix(boxes, np.float32, 4, "box"),
            labels=labels,
            scores=np.asarray(scores, np.float32),
            relations=_convert_to_matrix(relations, np.int64, 3, "relation"),
        )

    @classmethod
    def single(
        cls,
        id: str,
        boxes: ArrayLike = (),
        labels: ArrayLike | None = None,
        relations: ArrayLike = (),
        *,
        size: tuple[float, float] = (0, 0),
        photo: LazyImage | None = None,
    ) -> "SceneGraphs":
        """Build the graph of one image.

        Args:
            id: The image id.
            boxes: (N, 4) x1, y1, x2, y2 in pixels.
            labels: (N,) class indices from 1. Without labels, only SGCls can use the boxes.
            relations: (M, 3) subject row and object row in `boxes`, and predicate index from 1.
            size: The width and height that `boxes` refer to; (0, 0) if unknown.
            photo: The image, usually a `PhotoFile`.
        """
        box_count = len(_convert_to_matrix(boxes, np.float32, 4, "box"))
        if labels is None:
            labels = np.zeros(box_count)
        return cls.from_arrays(
            [id], [box_count], boxes, labels, relations, sizes=size, images=[photo]
        )

    @classmethod
    def create_empty(cls) -> "SceneGraphs":
        """Return a container without images."""
        return cls.from_arrays([], [], [], [])

    @classmethod
    def concat(cls, parts: Sequence["SceneGraphs"]) -> "SceneGraphs":
        """Concatenate the images of `parts`, and offset the box rows of their relations."""
        parts = [cls.create_empty(), *parts]
        columns = {
            field.name: np.concatenate([getattr(part, field.name) for part in parts])
            for field in fields(cls)
        }
        box_offsets = ragged.compute_offsets(np.array([len(part.boxes) for part in parts]))
        relation_counts = [len(part.relations) for part in parts]
        columns["relations"][:, :2] += box_offsets.repeat(relation_counts)[:, None]
        return cls(**columns)

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator["SceneGraphs"]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        counts = f"{len(self)} images, {len(self.boxes)} boxes, {len(self.relations)} relations"
        return f"SceneGraphs({counts})"

    def __getitem__(self, key: int | str | slice | Sequence[int] | Array) -> "SceneGraphs":
        """Select images by index, id, slice, list of indices or boolean mask."""
        indices = self.resolve_indices(key)
        box_counts = self.box_counts[indices]
        box_rows = ragged.concatenate_ranges(self.box_offsets[indices], box_counts)
        relations, _ = self.select_pairs(self.relations, indices)
        return SceneGraphs(
            ids=self.ids[indices],
            images=self.images[indices],
            sizes=self.sizes[indices],
            box_counts=box_counts,
            boxes=self.boxes.take(box_rows, 0),
            labels=self.labels.take(box_rows, 0),
            scores=self.scores.take(box_rows, 0),
            relations=relations,
        )

    def split_into_batches(self, batch_size: int) -> list["SceneGraphs"]:
        """Return consecutive groups of at most `batch_size` images."""
        return [self[start : start + batch_size] for start in range(0, len(self), batch_size)]

    def resolve_indices(self, key: int | str | slice | Sequence[int] | Array) -> Array:
        """Return the indices of the images that `self[key]` selects, as a 1-D array.

        Raises:
            WorkbenchError: If `key` is an unknown image id.
        """
        if isinstance(key, str):
            if (index := self.find_index(key)) is None:
                raise WorkbenchError(f"There is no image with the id {key!r}.")
            key = index
        return np.array(self._all_indices[key], ndmin=1)

    def find_index(self, image_id: object) -> int | None:
        """Return the index of an image, or None. The ids 17, 17.0 and "17.0" are equivalent."""
        if (text := str(image_id)) in self.index_by_id:
            return self.index_by_id[text]
        return self._index_by_normalized_id.get(normalize_id(text))

    def select_pairs(self, pairs: Array, image_indices: Array) -> tuple[Array, Array]:
        """Select the pairs of some images.

        Args:
            pairs: (P, 2 or more) array grouped by image, whose first two columns are box rows.
            image_indices: The images to select.

        Returns:
            The selected pairs, whose box rows refer to `self[image_indices]`, and their row
            indices in `pairs`.
        """
        if pairs is self.relations:  # cached, so that selecting one image takes constant time
            pair_counts = self.relation_counts
            pair_offsets = self._relation_offsets
        else:
            pair_counts = self.count_pairs(pairs)
            pair_offsets = ragged.compute_offsets(pair_counts)
        selected_counts = pair_counts[image_indices]
        rows = ragged.concatenate_ranges(pair_offsets[image_indices], selected_counts)
        new_box_offsets = ragged.compute_offsets(self.box_counts[image_indices])
        shifts = new_box_offsets - self.box_offsets[image_indices]
        selected = pairs.take(rows, 0)  # several times as fast as indexing
        selected[:, :2] += shifts.repeat(selected_counts)[:, None]
        return selected, rows

    def count_pairs(self, pairs: Array) -> Array:
        """Return the (B,) number of `pairs` in each image; column 0 is the subject's box row."""
        image_indices = self.box_image_indices[pairs[:, 0]]
        return np.bincount(image_indices, minlength=len(self))

    def replace_boxes(
        self, counts: ArrayLike, boxes: ArrayLike, labels: ArrayLike, scores: ArrayLike
    ) -> "SceneGraphs":
        """Return the same images with `counts` other boxes each, and without relations."""
        return self.from_arrays(
            self.ids, counts, boxes, labels, scores=scores, sizes=self.sizes, images=[*self.images]
        )

    def remap_labels(self, class_map: Array, predicate_map: Array) -> "SceneGraphs":
        """Return a copy with each class and predicate index replaced by its entry in the map."""
        predicates = predicate_map[self.relations[:, 2]]
        relations = np.column_stack([self.relations[:, :2], predicates])
        return replace(self, labels=class_map[self.labels], relations=relations)

    @cached_property
    def index_by_id(self) -> dict[str, int]:
        """The index of each image id."""
        return {image_id: index for index, image_id in enumerate(self.ids)}

    @cached_property
    def _index_by_normalized_id(self) -> dict[str, int]:
        return {normalize_id(image_id): index for index, image_id in enumerate(self.ids)}

    @cached_property
    def box_offsets(self) -> Array:
        """(B,) row of each image's first box."""
        return ragged.compute_offsets(self.box_counts)

    @cached_property
    def box_image_indices(self) -> Array:
        """(N,) index of each box's image."""
        return ragged.compute_group_indices(self.box_counts)

    @cached_property
    def relation_image_indices(self) -> Array:
        """(M,) index of each relation's image."""
        return self.box_image_indices[self.relations[:, 0]]

    @cached_property
    def relation_counts(self) -> Array:
        """(B,) number of relations in each image."""
        return self.count_pairs(self.relations)

    @cached_property
    def _relation_offsets(self) -> Array:
        return ragged.compute_offsets(self.relation_counts)

    @cached_property
    def _all_indices(self) -> Array:
        return np.arange(len(self))

    @property
    def has_image(self) -> Array:
        """(B,) bool: whether each image has pixels, in a file or in memory."""
        return np.array([image is not None for image in self.images], bool)

    @property
    def triplets(self) -> Array:
        """(M, 3) subject class, object class and predicate of each relation."""
        pair_labels = self.labels[self.relations[:, :2]]
        return np.column_stack([pair_labels, self.relations[:, 2]])

    @property
    def box_extents(self) -> Array:
        """(B, 2) float32 smallest width and height, at least 1, that contain an image's boxes."""
        extents = np.ones((len(self), 2), np.float32)
        np.maximum.at(extents, self.box_image_indices, self.boxes[:, 2:] + 1)
        return extents

    @property
    def image_signatures(self) -> list[str | None]:
        """The content signature of each image; None where it has no pixels."""
        return [image and image.compute_signature() for image in self.images]

    def compute_fingerprint(self, include_images: bool = False) -> str:
        """Return a hash of the annotations and, with `include_images`, of the image content."""
        return self._hash_annotations(self.image_signatures if include_images else False)

    def compute_legacy_fingerprint(self) -> str:
        """Return the fingerprint with images as version 0.2.0 computed it, from file metadata."""
        signatures = [
            image.compute_legacy_signature()
            if isinstance(image, PhotoFile)
            else image and image.compute_signature()
            for image in self.images
        ]
        return self._hash_annotations(signatures)

    def _hash_annotations(self, image_signatures: object) -> str:
        arrays = self.box_counts, self.boxes, self.labels, self.scores, self.relations
        return compute_fingerprint(self.ids.tolist(), self.sizes, *arrays, image_signatures)


def open_image(graphs: SceneGraphs, index: int) -> tuple[Image.Image, tuple[float, float]]:
    """Decode the image at `index`.

    Returns:
        The RGB image, and the width and height that its boxes refer to.

    Raises:
        WorkbenchError: If the image has no file, or the file is unreadable.
    """
    if graphs.images[index] is None:
        raise WorkbenchError(
            f"Image {graphs.ids[index]} has no image file. Pass the image directory with --images."
        )
    image = graphs.images[index].open()
    width, height = graphs.sizes[index].tolist()
    return image, (width, height) if width and height else image.size


def _convert_to_matrix(values: ArrayLike, dtype: type, column_count: int, row_name: str) -> Array:
    try:
        array: Array = np.asarray(values, dtype)
        return array.reshape(len(array), column_count)
    except (TypeError, ValueError, OverflowError):
        raise WorkbenchError(f"Each {row_name} must be a list of {column_count} numbers.") from None
