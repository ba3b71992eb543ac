"""Predictions as a ranked list of triplets, as one-stage models and Lu et al.'s code give them."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from workbench.common.errors import WorkbenchError, format_list
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.data.parsing.arrays import normalize_record, parse_float_array, parse_integer_array
from workbench.data.vocabulary import Vocabulary, normalize_spelling
from workbench.decision.formats.spool import SpooledPredictions, SpoolFile
from workbench.decision.predictions import Predictions

MAX_PROBABILITY = 1.001  # allows for rounding
MIN_SCORE = np.finfo(np.float32).tiny  # every row is a prediction, and a score of 0 would be none
MIN_QUANTILE = 1e-4  # above the `min_score` of every protocol, which is meant for probabilities


class TripletList(NamedTuple):
    """One image's P triplets, in rank order.

    Attributes:
        objects: The distinct boxes and labels, with label scores of 1.
        relations: (P, 3) subject row, object row and predicate.
        scores: (P,) float64 scores on any scale, or None if only the order is known.
        masks: The encoded mask of each box, not yet validated, or None.
    """

    objects: SceneGraphs
    relations: Array
    scores: Array | None
    masks: Any = None

    @property
    def has_probabilities(self) -> bool:
        """Whether every triplet has a score from 0 to 1."""
        if self.scores is None:
            return not len(self.relations)
        return bool(((self.scores >= 0) & (self.scores <= MAX_PROBABILITY)).all())

    @property
    def ranking_scores(self) -> Array:
        """(P,) `scores`, or else the reciprocal ranks."""
        return 1 / np.arange(1, len(self.relations) + 1) if self.scores is None else self.scores

    def to_predictions(self, predicate_count: int, levels: Array | None = None) -> Predictions:
        """Convert to `Predictions`.

        Args:
            predicate_count: R, including the background.
            levels: The distinct scores of all images, in ascending order. If given, each score is
                replaced by its quantile among them, which keeps the order across images.
        """
        scores = self.ranking_scores
        if levels is not None:
            quantiles = np.searchsorted(levels, scores, "right") / len(levels)
            offset = MIN_QUANTILE if len(levels) * MIN_QUANTILE > 1 else 0
            scores = offset + (1 - offset) * quantiles
        return Predictions.from_triplets(
            self.objects, self.relations, np.maximum(scores, MIN_SCORE), predicate_count
        )


def is_triplet_record(record: Mapping[str, Any]) -> bool:
    """Return whether an image's record lists triplets, and not pairs with all their scores."""
    return record.get("predicate_scores") is None and any(
        record.get(key) is not None for key in ("triplets", "predicates")
    )


def parse_triplet_record(record: Mapping[str, Any], vocabulary: Vocabulary) -> TripletList:
    """Validate one image's record, and sort its triplets by descending score.

    Boxes with equal coordinates, labels and masks become one object.

    Args:
        record: Has "id", and either "triplets" or the arrays "boxes", "labels", "pairs" and
            "predicates", with optional "scores" and "masks". See docs/formats.md.
        vocabulary: Defines the valid labels and predicates, which may be names or indices.

    Raises:
        WorkbenchError: A value is missing or invalid. The caller adds the file and the image.
    """
    record = {key: value for key, value in record.items() if value is not None}
    if "triplets" in record:
        record |= _convert_to_arrays(record["triplets"])
    predicates = _parse_indices(record.get("predicates", []), vocabulary.predicates, "predicates")
    if not len(predicates):
        record = {"boxes": [], "labels": [], "pairs": []} | record
    if missing_keys := [key for key in ("boxes", "labels", "pairs") if key not in record]:
        raise WorkbenchError(f"it lacks {format_list(missing_keys)}")
    boxes = parse_float_array(record["boxes"], "boxes", 4)
    labels = _parse_indices(record["labels"], vocabulary.classes, "labels")
    if len(labels) != len(boxes):
        raise WorkbenchError(f"each box needs one label; got {len(labels)} for {len(boxes)} boxes")
    pairs = parse_integer_array(record["pairs"], "pairs", 2)
    if ((pairs < 0) | (pairs >= len(boxes))).any():
        raise WorkbenchError(f"pairs must index its {len(boxes)} boxes from 0")
    if len(predicates) != len(pairs):
        raise WorkbenchError(
            f"each pair needs one predicate; got {len(predicates)} for {len(pairs)} pairs"
        )
    objects, masks, object_rows = _merge_equal_objects(
        str(record["id"]), boxes, labels, record.get("masks")
    )
    relations = np.column_stack([object_rows[pairs], predicates])
    scores = None
    if "scores" in record:
        scores = _parse_scores(record["scores"], len(pairs))
        order = np.argsort(-scores, kind="stable")
        relations, scores = relations[order], scores[order]
    return TripletList(objects, relations, scores, masks)


def _merge_equal_objects(
    image_id: str, boxes: Array, labels: Array, masks: Any
) -> tuple[SceneGraphs, Any, Array]:
    """Return the distinct objects in order of occurrence, their masks, and each box's new row."""
    has_masks = isinstance(masks, list) and len(masks) == len(boxes)
    mask_keys = map(str, masks) if has_masks else [None] * len(boxes)
    first_rows: dict[Hashable, int] = {}
    keys = zip(map(tuple, boxes.tolist()), labels.tolist(), mask_keys, strict=True)
    first_occurrences = [first_rows.setdefault(key, row) for row, key in enumerate(keys)]
    rows, new_rows = np.unique(np.array(first_occurrences, int), return_inverse=True)
    objects = SceneGraphs.from_arrays([image_id], [len(rows)], boxes[rows], labels[rows])
    return objects, [masks[row] for row in rows] if has_masks else masks, new_rows


def spool_triplet_lists(
    source: object, lists: Iterable[TripletList], predicate_count: int
) -> tuple[SpooledPredictions, bool]:
    """Store a file's triplet lists as `Predictions`, whose scores must be from 0 to 1.

    Args:
        source: The file, for error messages.
        lists: The triplets of each image.
        predicate_count: R, including the background.

    Returns:
        The predictions, and whether the file's scores are probabilities. Any other scores are
        replaced by their quantiles.

    Raises:
        WorkbenchError: Only some images have scores.
    """
    spool = SpoolFile()
    offsets = []
    has_probabilities = True
    for triplets in lists:
        offsets.append(spool.append_value(triplets))
        has_probabilities &= triplets.has_probabilities
    levels = None
    if not has_probabilities:
        distinct_scores = []
        id_by_score_presence = {}
        for triplets in map(spool.read_value, offsets):
            distinct_scores.append(np.unique(triplets.ranking_scores))
            if len(triplets.relations):
                id_by_score_presence[triplets.scores is not None] = triplets.objects.ids[0]
        if len(id_by_score_presence) > 1:
            raise WorkbenchError(
                f"{source}, image {id_by_score_presence[False]}: its triplets lack scores, which "
                f"those of image {id_by_score_presence[True]} have."
            )
        levels = np.unique(np.concatenate(distinct_scores))
    images = SpooledPredictions()
    for triplets in map(spool.read_value, offsets):
        images.add_image(triplets.to_predictions(predicate_count, levels), triplets.masks)
    return images, has_probabilities


def _convert_to_arrays(triplets: Any) -> dict[str, Any]:
    """Convert a list of triplet objects to arrays, with two boxes for each triplet."""
    if not isinstance(triplets, Sequence) or isinstance(triplets, str):
        raise WorkbenchError("triplets must be a list")
    arrays: dict[str, list[Any]] = {
        name: [] for name in ("boxes", "labels", "masks", "pairs", "predicates", "scores")
    }
    for index, value in enumerate(triplets):
        triplet = _get_fields(value, f"triplet {index}", ("subject", "predicate", "object"))
        arrays["predicates"].append(triplet["predicate"])
        arrays["scores"].append(triplet.get("score"))
        for role in "subject", "object":
            fields = _get_fields(triplet[role], f"the {role} of triplet {index}", ("box", "label"))
            box = parse_float_array(fields["box"], f"the {role}'s box of triplet {index}")
            if len(box) != 4:
                raise WorkbenchError(f"the {role}'s box of triplet {index} must have 4 numbers")
            arrays["pairs"].append(len(arrays["boxes"]))
            arrays["boxes"].append(box)
            arrays["labels"].append(fields["label"])
            arrays["masks"].append(fields.get("mask"))
    for name in "masks", "scores":
        if all(value is None for value in arrays[name]):
            del arrays[name]
    for index, score in enumerate(arrays.get("scores", ())):
        if score is None:
            raise WorkbenchError(f"triplet {index} lacks score, which other triplets have")
    return arrays


def _get_fields(value: Any, name: str, required_keys: Sequence[str]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise WorkbenchError(f"{name} must be an object with the keys {format_list(required_keys)}")
    fields = normalize_record(value)
    if missing_keys := [key for key in required_keys if key not in fields]:
        raise WorkbenchError(f"{name} lacks {format_list(missing_keys)}")
    return fields


@lru_cache(2)
def _build_name_index(names: tuple[str, ...]) -> dict[str, int]:
    indices = {name: index for index, name in enumerate(names) if index}
    return {normalize_spelling(name): index for name, index in indices.items()} | indices


def _parse_indices(values: Any, names: tuple[str, ...], key: str) -> Array:
    """Convert names, or indices from 1, to an int64 vector of indices into `names`."""
    if isinstance(values, list):
        values = [
            _resolve_name(value, names, key) if isinstance(value, str) else value
            for value in values
        ]
    indices = parse_integer_array(values, key)
    invalid = indices[(indices < 1) | (indices >= len(names))]
    if len(invalid):
        raise WorkbenchError(f"{key} must be from 1 to {len(names) - 1}; got {invalid[0]}")
    return indices


def _resolve_name(text: str, names: tuple[str, ...], key: str) -> float:
    indices = _build_name_index(names)
    if index := indices.get(text) or indices.get(normalize_spelling(text)):
        return index
    try:
        return float(text)
    except ValueError:
        raise WorkbenchError(f"{text!r} is not among the {key}: {format_list(names[1:])}") from None


def _parse_scores(values: Any, triplet_count: int) -> Array:
    with suppress(TypeError, ValueError, OverflowError):
        scores = np.asarray(values, np.float64).reshape(-1)  # float32 could tie unequal scores
        if len(scores) == triplet_count and np.isfinite(scores).all():
            return scores
    raise WorkbenchError(f"scores must be {triplet_count} finite numbers, one for each triplet")
