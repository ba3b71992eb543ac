"""`DatasetBuilder`, which assembles a dataset with an open vocabulary from individual records."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from workbench.common.errors import WorkbenchError
from workbench.common.ragged import Array, sort_by_group
from workbench.data.dataset import SPLITS, Dataset
from workbench.data.diagnostics import Diagnostics
from workbench.data.graphs import SceneGraphs
from workbench.data.images.files import PhotoFile
from workbench.data.matching import compute_name_key
from workbench.data.parsing.arrays import stack_rows
from workbench.data.parsing.text_columns import TextColumn
from workbench.data.vocabulary import Vocabulary

UNNAMED_BOXES = "Boxes without a name, dropped"
INVERTED_BOXES = "Boxes whose width or height is negative, dropped"
DANGLING_RELATIONS = "Relations that refer to a missing box, dropped"
UNNAMED_RELATIONS = "Relations without a predicate, dropped"


class ImageRecord(NamedTuple):
    """An image of a `DatasetBuilder`.

    Attributes:
        id: The image id.
        split: "train", "val" or "test".
        size: The width and height in pixels, with 0 for an unknown value.
        file: The image file, if it was found.
        file_name: The annotation's file name, if it has one besides the id.
    """

    id: str
    split: str
    size: tuple[float, float]
    file: PhotoFile | None
    file_name: str | None = None


class NamedAnnotations(NamedTuple):
    """N boxes and M relations in any image order, with names instead of indices.

    Attributes:
        box_image_indices: (N,) the image of each box.
        boxes: (N, 4) x1, y1, x2, y2 in pixels.
        class_names: The N class names as written.
        class_name_counts: The occurrences of each spelling, with the repeated records of a box.
        pairs: (M, 2) the subject's and the object's row in `boxes`.
        predicate_names: The M predicate names as written.
    """

    box_image_indices: Array
    boxes: Array
    class_names: TextColumn
    class_name_counts: Mapping[str, int]
    pairs: Array
    predicate_names: TextColumn


class DatasetBuilder:
    """Collects images, boxes and relations in any image order, with class and predicate names.

    Attributes:
        diagnostics: Counts the records that are dropped or corrected.
        images: The images, by image index.
        boxes: x1, y1, x2, y2 in pixels, by box index.
        class_names: The class name as written, by box index.
    """

    def __init__(self) -> None:
        self.diagnostics = Diagnostics()
        self.images: list[ImageRecord] = []
        self.boxes: list[Sequence[float]] = []
        self.class_names: list[str] = []
        self._box_indices: dict[tuple[int, Hashable], int] = {}  # By image index and box key.
        # The names in later records of a known box, which count toward the most common spelling.
        self._repeated_class_names: list[str] = []
        self._pairs: list[tuple[int, int]] = []
        self._predicate_names: list[str] = []

    def add_image(self, image: ImageRecord) -> int:
        """Add an image, and return its index."""
        self.images.append(image)
        return len(self.images) - 1

    def get_box_index(self, image_index: int, key: Hashable) -> int | None:
        """Return the index of the image's box with `key`, or None if there is none."""
        return self._box_indices.get((image_index, key))

    def add_box(
        self, image_index: int, key: Hashable, class_name: str, box: Sequence[float]
    ) -> int | None:
        """Add a box, unless the image already has one with `key`.

        Args:
            image_index: A result of `add_image`.
            key: Identifies the box within its image. The first record of a key is kept.
            class_name: The name of its class.
            box: x1, y1, x2, y2 in pixels.

        Returns:
            The box's index, or None if it was dropped for an empty name or a negative size.
        """
        box_key = image_index, key
        box_index = self._box_indices.get(box_key)
        if box_index is not None:
            if self.has_class_name(box_index, class_name):
                self._repeated_class_names.append(class_name)
            return box_index
        if not class_name:
            self._count_dropped(UNNAMED_BOXES, image_index)
            return None
        if box[2] < box[0] or box[3] < box[1]:
            self._count_dropped(INVERTED_BOXES, image_index)
            return None
        box_index = len(self.boxes)
        self._box_indices[box_key] = box_index
        self.boxes.append(box)
        self.class_names.append(class_name)
        return box_index

    def has_class_name(self, box_index: int, class_name: str) -> bool:
        """Return whether a box has the class `class_name`, in any spelling."""
        box_name = self.class_names[box_index]
        return class_name == box_name or compute_name_key(class_name) == compute_name_key(box_name)

    def add_relation(
        self,
        image_index: int,
        subject_index: int | None,
        object_index: int | None,
        predicate_name: str,
    ) -> None:
        """Add a relation between two box indices. It is dropped if a box or the name is missing."""
        if subject_index is None or object_index is None:
            self._count_dropped(DANGLING_RELATIONS, image_index)
        elif not predicate_name:
            self._count_dropped(UNNAMED_RELATIONS, image_index)
        else:
            self._pairs.append((subject_index, object_index))
            self._predicate_names.append(predicate_name)

    def build_dataset(self, name: str, format_name: str) -> Dataset:
        """Return the result of `assemble_dataset` for the records so far."""
        class_names = TextColumn.from_cells(self.class_names)
        annotations = NamedAnnotations(
            box_image_indices=np.array([image_index for image_index, _ in self._box_indices], int),
            boxes=stack_rows(self.boxes, float, 4),
            class_names=class_names,
            class_name_counts=Counter(self._repeated_class_names)
            + Counter(class_names.count_values()),
            pairs=stack_rows(self._pairs, int, 2),
            predicate_names=TextColumn.from_cells(self._predicate_names),
        )
        return assemble_dataset(name, format_name, self.images, annotations, self.diagnostics)

    def _count_dropped(self, message: str, image_index: int) -> None:
        image_id = self.images[image_index].id
        self.diagnostics.add_warning(message, f"image {image_id}")


def assemble_dataset(
    name: str,
    format_name: str,
    images: Sequence[ImageRecord],
    annotations: NamedAnnotations,
    diagnostics: Diagnostics,
) -> Dataset:
    """Return the dataset, with a sorted vocabulary and the notes of `diagnostics`.

    Raises:
        WorkbenchError: There is no relation.
    """
    if not len(annotations.pairs):
        messages = ["The data contains no usable relation.", *diagnostics.notes]
        raise WorkbenchError(" ".join(messages))
    classes, labels = _index_names(
        annotations.class_names, annotations.class_name_counts, diagnostics
    )
    predicates, predicate_indices = _index_names(
        annotations.predicate_names, annotations.predicate_names.count_values(), diagnostics
    )
    relations = np.column_stack([annotations.pairs, predicate_indices])
    box_order, relations = sort_by_group(annotations.box_image_indices, relations)
    image_ids, splits, sizes, files, image_file_names = zip(*images, strict=True)
    graphs = SceneGraphs.from_arrays(
        ids=image_ids,
        box_counts=np.bincount(annotations.box_image_indices, minlength=len(images)),
        boxes=annotations.boxes.take(box_order, 0),
        labels=labels[box_order],
        relations=relations,
        sizes=stack_rows(sizes, float, 2),
        images=files,
    )
    stored = {splits[0]: graphs}
    if len(split_names := set(splits)) > 1:
        image_splits = np.array(splits, object)
        stored = {split: graphs[image_splits == split] for split in SPLITS if split in split_names}
    file_names = {
        (split, image_id): file_name
        for split, image_id, file_name in zip(splits, image_ids, image_file_names, strict=True)
        if file_name
    }
    return Dataset(
        name,
        Vocabulary.from_names(classes, predicates),
        stored,
        format_name,
        notes=diagnostics.notes,
        warnings=diagnostics.warnings,
        file_names=file_names,
    )


def _index_names(
    names: TextColumn, counts: Mapping[str, int], diagnostics: Diagnostics
) -> tuple[list[str], Array]:
    """Merge the spellings of each name.

    Args:
        names: The name of each record.
        counts: The number of occurrences of each spelling.
        diagnostics: Receives a note for each name with several spellings.

    Returns:
        The sorted names in their most common spelling, and each record's index from 1.
    """

    def rank_spelling(name: str) -> tuple[int, int, str]:
        # Ties go to ASCII and lower case, so that the order of the records has no effect.
        return -counts[name], len(ascii(name)), name.swapcase()

    spellings_by_key: dict[str, list[str]] = {}
    for name in sorted(counts, key=rank_spelling):
        spellings_by_key.setdefault(compute_name_key(name), []).append(name)
    vocabulary_names: list[str] = []
    index_by_name: dict[str, int] = {}
    for _, spellings in sorted(spellings_by_key.items()):
        if len(spellings) > 1:
            diagnostics.add_note("Names with several spellings, merged", " = ".join(spellings))
        vocabulary_names.append(spellings[0])
        index_by_name |= dict.fromkeys(spellings, len(vocabulary_names))
    return vocabulary_names, np.array([index_by_name[name] for name in names.values])[names.codes]
