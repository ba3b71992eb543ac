"""Building scene graphs for formats with a fixed vocabulary and per-image box indices."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from workbench.common import ragged
from workbench.common.errors import WorkbenchError
from workbench.data.graphs import SceneGraphs
from workbench.data.images.index import ImageIndex
from workbench.data.parsing.arrays import stack_rows
from workbench.data.vocabulary import Vocabulary


class IndexedImage(NamedTuple):
    """One image's annotation. Box indices start at 0.

    Attributes:
        image_id: The image id.
        file_name: The annotation's name for the image file.
        size: The width and height in pixels, with 0 for an unknown value.
        boxes: x1, y1, x2, y2 in pixels.
        labels: The class index of each box.
        relations: The subject's index in `boxes`, the object's, and the predicate index.
    """

    image_id: str
    file_name: str
    size: tuple[float, float]
    boxes: Sequence[Sequence[float]]
    labels: Sequence[int]
    relations: Sequence[Sequence[int]]


def build_graphs(
    images: Sequence[IndexedImage],
    vocabulary: Vocabulary,
    image_index: ImageIndex,
    split: str,
    first_label: int = 0,
    first_predicate: int = 0,
    merges_equal_boxes: bool = False,
) -> SceneGraphs:
    """Validate the indices of one split's images, find their files, and build their graphs.

    Args:
        images: The split's images.
        vocabulary: The names of the classes and predicates.
        image_index: Resolves the file names.
        split: The split's name.
        first_label: The file's index of the first class: 1 if it counts the background.
        first_predicate: The same for the predicates.
        merges_equal_boxes: Whether an image's boxes with equal labels and corners are one object.

    Raises:
        WorkbenchError: An index is out of range. The message names the image.
    """
    box_counts = np.array([len(image.boxes) for image in images], np.int64)
    relation_counts = np.array([len(image.relations) for image in images], np.int64)
    for index in np.flatnonzero(box_counts != [len(image.labels) for image in images]):
        image = images[int(index)]
        check_parallel_lists(
            f"Image {image.image_id}", {"boxes": image.boxes, "labels": image.labels}
        )
    labels = np.fromiter(chain.from_iterable(image.labels for image in images), np.int64)
    relations = stack_rows(chain.from_iterable(image.relations for image in images), np.int64, 3)
    box_image_indices = ragged.compute_group_indices(box_counts)
    relation_image_indices = ragged.compute_group_indices(relation_counts)
    available_box_counts = box_counts[relation_image_indices]
    subjects, objects, predicates = relations.T
    predicate_count = len(vocabulary.predicates) - 1
    for kind, indices, first_index, counts, image_indices in (
        ("class", labels, first_label, len(vocabulary.classes) - 1, box_image_indices),
        ("subject box", subjects, 0, available_box_counts, relation_image_indices),
        ("object box", objects, 0, available_box_counts, relation_image_indices),
        ("predicate", predicates, first_predicate, predicate_count, relation_image_indices),
    ):
        invalid_rows = np.flatnonzero((indices < first_index) | (indices >= first_index + counts))
        if len(invalid_rows):
            row = invalid_rows[0]
            count = np.broadcast_to(counts, indices.shape)[row]
            raise WorkbenchError(
                f"Image {images[image_indices[row]].image_id} refers to a {kind} with the index "
                f"{indices[row]}, but {count} are listed, numbered from {first_index}."
            )
    relations[:, :2] += ragged.compute_offsets(box_counts)[relation_image_indices, None]
    relations[:, 2] += 1 - first_predicate
    boxes = stack_rows(chain.from_iterable(image.boxes for image in images), np.float32, 4)
    if merges_equal_boxes:
        rows, box_indices = ragged.index_distinct_rows(box_image_indices, labels, *boxes.T)
        boxes, labels = boxes.take(rows, 0), labels[rows]
        box_counts = np.bincount(box_image_indices[rows], minlength=len(images))
        relations[:, :2] = box_indices[relations[:, :2]]
    return SceneGraphs.from_arrays(
        ids=[image.image_id for image in images],
        box_counts=box_counts,
        boxes=boxes,
        labels=labels + 1 - first_label,
        relations=relations,
        sizes=[image.size for image in images],
        images=[image_index.find_image(image.file_name, split, image.size) for image in images],
    )


def collect_file_names(
    images_by_split: Mapping[str, Sequence[IndexedImage]],
) -> dict[tuple[str, str], str]:
    """Return the file names by split and image id, for `Dataset.file_names`."""
    return {
        (split, image.image_id): image.file_name
        for split, images in images_by_split.items()
        for image in images
    }


def check_parallel_lists(record_name: str, lists: Mapping[str, Any]) -> None:
    """Raise a WorkbenchError that names the record unless all `lists` have the same length."""
    if len(set(map(len, lists.values()))) > 1:
        lengths = ", ".join(f"{name} {len(values):,}" for name, values in lists.items())
        raise WorkbenchError(f"{record_name} has parallel lists of different lengths: {lengths}.")
