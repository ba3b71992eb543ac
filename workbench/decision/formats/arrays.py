"""`save_predictions`: converts another code base's arrays to a predictions file."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from workbench.common.errors import WorkbenchError, format_list, resolve_choice
from workbench.common.files import PathLike, resolve_path
from workbench.common.settings import TASKS
from workbench.data.load import DataLike, load_dataset
from workbench.data.parsing.fields import add_error_context, normalize_id
from workbench.data.vocabulary import Vocabulary
from workbench.decision.formats.json_format import write_predictions
from workbench.decision.formats.json_records import parse_image_record
from workbench.decision.formats.triplets import is_triplet_record, parse_triplet_record
from workbench.decision.predictions import Predictions

REQUIRED_KEYS = ("id", "boxes", "labels", "pairs", "predicate_scores")
logger = logging.getLogger("workbench")


def save_predictions(
    images: Iterable[Mapping[str, Any]],
    path: PathLike,
    data: DataLike,
    task: str,
    *,
    method: str | None = None,
    rank: bool = True,
) -> Path:
    """Validate each image's arrays, and write them as a file for `evaluate_predictions`.

    Args:
        images: One mapping of arrays, tensors or lists per image: "id"; "boxes", (N, 4) x1, y1,
            x2, y2 in pixels of the original image; "labels", (N,); "pairs", (P, 2) box indices;
            "predicate_scores", (P, R) with the background in column 0; and optionally
            "label_scores", (N,). A triplet list has "predicates", (P,), and "scores", (P,) from
            0 to 1, in place of "predicate_scores", and is always sorted by those scores.
        path: The JSON file to write.
        data: The dataset whose vocabulary defines the label and predicate indices.
        task: "predcls", "sgcls" or "sgdet".
        method: The name of the row in tables.
        rank: Whether to sort the pairs by triplet score. If False, their order is the ranking.

    Returns:
        The path of the file.

    Raises:
        WorkbenchError: A record is invalid. The message names the image.
    """
    vocabulary = load_dataset(data).vocabulary
    task = resolve_choice("task", task, TASKS)
    predictions = validate_image_records(images, vocabulary)
    if rank:
        predictions = map(Predictions.sort_pairs, predictions)
    write_predictions(path, predictions, vocabulary, task, "none", method)
    return resolve_path(path)


def validate_image_records(
    images: Iterable[Mapping[str, Any]], vocabulary: Vocabulary
) -> Iterator[Predictions]:
    """Yield the predictions of each record, which has the form that `save_predictions` takes."""
    seen_ids = set()
    list_flags = set()
    has_masks = False
    for index, image in enumerate(images):
        if not isinstance(image, Mapping):
            raise WorkbenchError(
                f"Expected a list with a dict for each image, with the keys "
                f"{format_list(REQUIRED_KEYS)}; item {index} is a {type(image).__name__}."
            )
        with add_error_context("The predictions", f"image {image.get('id', f'number {index}')}"):
            required_keys = ("id",) if is_triplet_record(image) else ("id", "boxes")
            if missing_keys := [key for key in required_keys if key not in image]:
                raise WorkbenchError(f"it lacks {format_list(missing_keys)}")
            record = {
                key: value.tolist() if torch.is_tensor(value) else value
                for key, value in image.items()
            }
            image_id = normalize_id(str(record["id"]))
            if image_id in seen_ids:
                raise WorkbenchError("its id occurs twice")
            seen_ids.add(image_id)
            predictions = _parse_record(record, vocabulary)
            if len(predictions.pairs):
                list_flags.add(predictions.is_triplet_list)
            if len(list_flags) > 1:
                raise WorkbenchError("all images must have predicate_scores, or all triplet lists")
            has_masks |= record.get("masks") is not None
        yield predictions
    if has_masks:
        logger.warning("The masks are ignored. To score masks, write the JSON file directly.")


def _parse_record(record: Mapping[str, Any], vocabulary: Vocabulary) -> Predictions:
    if not is_triplet_record(record):
        return parse_image_record(record, vocabulary, min_label=1, is_factual=True)
    triplets = parse_triplet_record(record, vocabulary)
    if not triplets.has_probabilities:
        raise WorkbenchError("each triplet needs a score from 0 to 1")
    return triplets.to_predictions(len(vocabulary.predicates))
