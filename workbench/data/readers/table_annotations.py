"""The distinct boxes and the relations in the rows of a relation table."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from workbench.common import ragged
from workbench.common.ragged import Array
from workbench.data.diagnostics import Diagnostics
from workbench.data.matching import compute_name_key
from workbench.data.parsing.class_codes import CodeNames
from workbench.data.parsing.rows import RelationRows
from workbench.data.parsing.text_columns import concatenate_columns, interleave_columns
from workbench.data.readers.builder import NamedAnnotations

ATTRIBUTE_MESSAGE = "Attribute rows with the predicate `is`, not read as relations"
INCOMPLETE_MESSAGE = "Rows with a missing name or coordinate, not read as relations"
COMMENT_MESSAGE = "Rows without an image or a relation, skipped"


def extract_annotations(
    rows: RelationRows,
    boxes: Array,
    row_image_indices: Array,
    classes: CodeNames,
    predicates: CodeNames,
    diagnostics: Diagnostics,
) -> NamedAnnotations:
    """Collect each row's boxes and relation. A row may also have only one box, or only an image.

    Args:
        rows: The N rows of one table.
        boxes: (N, 2, 4) their subject and object boxes, in pixels.
        row_image_indices: (N,) their images, with -1 for a comment row.
        classes: Translates the class cells.
        predicates: Translates the predicate cells.
        diagnostics: Receives the rows that give no relation.
    """
    predicate_cells = rows.texts["predicate"]
    has_second_box = rows.is_complete[:, 1] & (boxes[:, 0] != boxes[:, 1]).any(1)
    is_attribute = predicate_cells.test_values(lambda cell: compute_name_key(cell) == "is")
    is_attribute &= ~has_second_box

    # A slot is the subject or the object of a row, with the index 2 * row or 2 * row + 1.
    has_box = np.array(rows.is_complete, order="C")
    has_box[:, 1] &= ~is_attribute
    class_cells = interleave_columns(rows.texts["subject"], rows.texts["object"])
    class_names = class_cells.select_rows(has_box.ravel()).map_values(classes.get_name)
    is_named = class_names.test_values()  # A cell of NUL characters gives an empty name.
    slots = np.flatnonzero(has_box)[is_named]
    class_names = class_names.select_rows(is_named)
    image_indices = row_image_indices[slots // 2]
    corners = boxes.transpose(2, 0, 1).reshape(4, -1).take(slots, 1)
    name_keys = class_names.map_values(compute_name_key).codes
    first_indices, box_indices = ragged.index_distinct_rows(image_indices, name_keys, *corners)
    pairs = np.full((len(boxes), 2), -1)
    pairs.ravel()[slots] = box_indices

    is_relation = (pairs[:, 0] >= 0) & (pairs[:, 1] >= 0) & predicate_cells.test_values()
    predicate_names = predicate_cells.select_rows(is_relation).map_values(predicates.get_name)
    has_name = predicate_names.test_values()
    is_relation[np.flatnonzero(is_relation)] = has_name
    predicate_names = predicate_names.select_rows(has_name)
    diagnostics.add_cases(ATTRIBUTE_MESSAGE, rows.list_locations(is_attribute))
    _report_skipped_rows(rows, ~is_relation & ~is_attribute, row_image_indices >= 0, diagnostics)
    return NamedAnnotations(
        box_image_indices=image_indices[first_indices],
        boxes=corners.take(first_indices, 1).T,
        class_names=class_names.select_rows(first_indices),
        class_name_counts=class_names.count_values(),
        pairs=pairs.compress(is_relation, 0),
        predicate_names=predicate_names,
    )


def concatenate_annotations(parts: Sequence[NamedAnnotations]) -> NamedAnnotations:
    """Join the annotations of one or more tables."""
    if len(parts) == 1:
        return parts[0]
    offsets = ragged.compute_offsets(np.array([len(part.boxes) for part in parts]))
    return NamedAnnotations(
        box_image_indices=np.concatenate([part.box_image_indices for part in parts]),
        boxes=np.concatenate([part.boxes for part in parts]),
        class_names=concatenate_columns([part.class_names for part in parts]),
        class_name_counts=sum((Counter(part.class_name_counts) for part in parts), Counter[str]()),
        pairs=np.concatenate([x.pairs + offset for x, offset in zip(parts, offsets, strict=True)]),
        predicate_names=concatenate_columns([part.predicate_names for part in parts]),
    )


def _report_skipped_rows(
    rows: RelationRows, is_skipped: Array, has_image: Array, diagnostics: Diagnostics
) -> None:
    """Report the rows without a relation, except those that state only an image or a subject."""
    has_names = rows.texts["subject"].test_values() & rows.texts["object"].test_values()
    is_comment = ~has_image & ~has_names  # Such as a row of totals.
    is_subject_partial = rows.is_present[:, 0] & ~rows.is_complete[:, 0]
    has_relation_cell = rows.texts["predicate"].test_values() | rows.is_present[:, 1]
    is_incomplete = ~is_comment & (~has_image | has_relation_cell | is_subject_partial)
    diagnostics.add_cases(INCOMPLETE_MESSAGE, rows.list_locations(is_skipped & is_incomplete))
    comment_locations = rows.list_locations(is_skipped & is_comment)
    diagnostics.add_cases(COMMENT_MESSAGE, comment_locations, is_warning=False)
