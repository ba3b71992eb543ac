"""Validation of one image's record in a predictions file."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.common.errors import WorkbenchError, format_list
from workbench.common.ragged import compute_pair_keys
from workbench.data.graphs import SceneGraphs
from workbench.data.parsing.arrays import (
    check_probabilities,
    parse_float_array,
    parse_floats,
    parse_integer_array,
)
from workbench.data.vocabulary import Vocabulary
from workbench.decision.predictions import Predictions

ARRAY_KEYS = "boxes", "labels", "pairs", "predicate_scores"


def parse_image_record(
    record: Mapping[str, Any], vocabulary: Vocabulary, min_label: int, is_factual: bool
) -> Predictions:
    """Validate one image's record, and convert it to `Predictions`.

    Args:
        record: Has "id", `ARRAY_KEYS`, and optionally "label_scores" and "background_scores". With
            fewer than two boxes, the arrays that would be empty may be absent.
        vocabulary: Defines the valid labels and the number of predicate scores.
        min_label: 0 if a box may have the background label, and otherwise 1.
        is_factual: Whether column 0 of the predicate scores is the factual background score.

    Raises:
        WorkbenchError: An array is missing or invalid. The caller adds the file and the image.
    """
    record = {key: value for key, value in record.items() if value is not None}
    boxes = parse_float_array(record.get("boxes", []), "boxes", 4)
    optional_keys = {0: ARRAY_KEYS, 1: ARRAY_KEYS[2:]}.get(len(boxes), ())
    record = {key: [] for key in optional_keys} | record
    if missing_keys := [key for key in ARRAY_KEYS if key not in record]:
        raise WorkbenchError(f"it lacks {format_list(missing_keys)}")

    labels = parse_integer_array(record["labels"], "labels")
    label_scores = parse_float_array(
        record.get("label_scores", np.ones(len(labels))), "label scores"
    )
    objects = SceneGraphs.from_arrays(
        [record["id"]], [len(boxes)], boxes, labels, scores=check_probabilities(label_scores)
    )
    if ((labels < min_label) | (labels >= len(vocabulary.classes))).any():
        raise WorkbenchError(f"labels must be from 1 to {len(vocabulary.classes) - 1}")

    pairs = parse_integer_array(record["pairs"], "pairs", 2)
    if ((pairs < 0) | (pairs >= len(boxes))).any():
        raise WorkbenchError(f"pairs must index its {len(boxes)} boxes from 0")
    sorted_keys = np.sort(compute_pair_keys(pairs))
    if not np.diff(sorted_keys).all():
        raise WorkbenchError(
            "a pair is listed twice; give each pair one row, with the scores of all predicates"
        )

    column_count = len(vocabulary.predicates)
    scores = parse_floats(record["predicate_scores"], "predicate scores")
    has_wrong_width = len(pairs) > 0 and scores.shape[-1:] != (column_count,)
    if scores.size != len(pairs) * column_count or has_wrong_width:
        raise WorkbenchError(
            f"each pair needs {column_count} predicate scores, with the background score first"
        )
    scores = check_probabilities(scores.reshape(len(pairs), column_count))

    background = scores[:, 0] if is_factual or not len(pairs) else None
    if "background_scores" in record:
        background = check_probabilities(
            parse_float_array(record["background_scores"], "background scores")
        )
        if len(background) != len(pairs):
            raise WorkbenchError(
                f"each pair needs one background score; got {len(background)} for "
                f"{len(pairs)} pairs"
            )
    return Predictions(objects, pairs, scores, background)
