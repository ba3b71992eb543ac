"""Streaming reader and writer of the JSON predictions file that docs/formats.md describes."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NotRequired

import numpy as np
from pydantic import ConfigDict, with_config
from pydantic_core import to_json
from typing_extensions import TypedDict

from workbench.common.errors import WorkbenchError, resolve_choice
from workbench.common.files import PathLike, pause_garbage_collection, resolve_path
from workbench.common.json_stream import iterate_json_members
from workbench.common.outputs import stage_output_file
from workbench.common.settings import TASKS
from workbench.common.validation import validate_schema
from workbench.data.graphs import SceneGraphs
from workbench.data.images.files import PhotoFile
from workbench.data.images.index import get_stem
from workbench.data.matching import match_image_names
from workbench.data.parsing.arrays import check_boxes_key, check_pixel_units, normalize_record
from workbench.data.parsing.fields import add_error_context, normalize_id
from workbench.data.vocabulary import Vocabulary, remove_background
from workbench.decision.formats import sgb_format, vrd_format
from workbench.decision.formats.json_records import parse_image_record
from workbench.decision.formats.spool import SpooledPredictions, SpoolFile
from workbench.decision.formats.triplets import (
    TripletList,
    is_triplet_record,
    parse_triplet_record,
    spool_triplet_lists,
)
from workbench.decision.predictions import Predictions

FILE_PREFIX = '{"task": '  # the first characters of every file that `write_predictions` writes
LENIENT_CONFIG = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)


@with_config(LENIENT_CONFIG)
class ImageRecord(TypedDict):
    """The schema of one image. The arrays are absent or null for an image without detections."""

    id: str
    file: NotRequired[Any]  # a file name need not be valid Unicode
    boxes: NotRequired[Any]
    labels: NotRequired[Any]
    label_scores: NotRequired[Any]
    pairs: NotRequired[Any]
    predicate_scores: NotRequired[Any]
    background_scores: NotRequired[Any]
    masks: NotRequired[Any]
    triplets: NotRequired[Any]
    predicates: NotRequired[Any]
    scores: NotRequired[Any]


PAIR_RECORD_KEYS = ImageRecord.__annotations__.keys() - {"masks", "predicates", "scores"}


@with_config(LENIENT_CONFIG)
class Document(TypedDict):
    """The schema of the file's top level."""

    images: list[Any]  # streamed, and validated one record at a time
    task: NotRequired[str]
    effect: NotRequired[str]
    method: NotRequired[str]
    warnings: NotRequired[list[str]]
    classes: NotRequired[list[str]]
    predicates: NotRequired[list[str]]


def write_predictions(
    path: PathLike,
    batches: Iterable[Predictions],
    vocabulary: Vocabulary,
    task: str,
    effect: str,
    method: str | None = None,
    warnings: Sequence[str] = (),
) -> None:
    """Stream predictions to a JSON file, one image per line. The file is replaced atomically.

    Args:
        path: The file to write.
        batches: The predictions, with boxes in pixels of the original images.
        vocabulary: The names of the label and predicate indices.
        task: "predcls", "sgcls" or "sgdet".
        effect: The effect of the decision that gave the scores.
        method: The name of the row in tables.
        warnings: Caveats that any evaluation of the file repeats.
    """
    header: dict[str, object] = {"task": task, "effect": effect}
    if method:
        header["method"] = method
    if warnings:
        header["warnings"] = list(warnings)
    header["classes"] = vocabulary.classes[1:]
    header["predicates"] = vocabulary.predicates[1:]
    with (
        stage_output_file(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8") as file,
    ):
        file.write(json.dumps(header).removesuffix("}") + ', "images": [')
        for index, image in enumerate(chain.from_iterable(batches)):
            separator = ",\n" if index else "\n"
            file.write(separator + _serialize_image(image, effect, temporary_path.parent))
        file.write("\n]}\n")


def _serialize_image(image: Predictions, effect: str, directory: Path) -> str:
    """Return one image's JSON record, with its file path relative to `directory`."""
    names = {"id": image.objects.ids[0]}
    image_file = image.objects.images[0]
    if isinstance(image_file, PhotoFile) and image_file.upright:  # the reader applies EXIF rotation
        path = resolve_path(Path(image_file.path).parent) / Path(image_file.path).name
        if path.anchor == directory.anchor:  # Windows has no relative path to another drive
            path = Path(os.path.relpath(path, directory))
        names["file"] = path.as_posix()
    arrays = {
        "boxes": image.objects.boxes,
        "labels": image.objects.labels,
        "label_scores": image.objects.scores,
        "pairs": image.pairs,
        "predicate_scores": image.predicate_scores,
    }
    if image.is_triplet_list:
        del arrays["label_scores"], arrays["predicate_scores"]
        arrays |= {"predicates": image.predicates, "scores": image.triplet_scores}
    # An effect changes column 0, and so does tau.
    elif image.background is not None and (
        effect != "none" or not np.array_equal(image.background, image.predicate_scores[:, 0])
    ):
        arrays["background_scores"] = image.background
    # `to_json` is six times faster for numbers, but rejects a name that is not valid Unicode.
    arrays_json = to_json({name: array.tolist() for name, array in arrays.items()}).decode()
    return f"{json.dumps(names)[:-1]}, {arrays_json[1:]}"


@dataclass(frozen=True)
class PredictionsFile:
    """The contents of a predictions file.

    Attributes:
        path: The file.
        images: The predictions, by the file's image ids.
        image_files: The image files that the file names and that exist, by the same ids.
        vocabulary: The names of the file's label and predicate indices.
        task: The task, if the file states it.
        method: The method's name, if the file states it.
        unscored_image_ids: The images without label scores, which count as 1.
        resize_limits: The short side and maximum long side of SGB's input image, if the boxes are
            in its pixels. None if they are in pixels of the original images.
        has_file_name_ids: Whether the ids are stems of image file names, and not a dataset's ids.
        warnings: The caveats of the run that wrote the file, which qualify its scores.
        has_probabilities: False if the scores are quantiles of a triplet list's own scores.
    """

    path: Path
    images: SpooledPredictions
    image_files: dict[str, PhotoFile]
    vocabulary: Vocabulary
    task: str | None = None
    method: str | None = None
    unscored_image_ids: tuple[str, ...] = ()
    resize_limits: tuple[int, int] | None = None
    has_file_name_ids: bool = False
    warnings: tuple[str, ...] = ()
    has_probabilities: bool = True

    def list_images(self) -> SceneGraphs:
        """Return the images that the file names, without boxes."""
        image_ids = list(self.images)
        image_files = [self.image_files.get(image_id) for image_id in image_ids]
        return SceneGraphs.from_arrays(image_ids, [0] * len(image_ids), [], [], images=image_files)

    def match_image_ids(
        self, images: SceneGraphs, annotated_file_names: Mapping[str, str] = {}
    ) -> dict[str, str]:
        """Map the id of each of `images` that the file has to its id in the file.

        Args:
            images: The images to look up.
            annotated_file_names: The file names that the annotations state, by image id.
        """
        with add_error_context(self.path, "in its ids"):
            return match_image_names(
                self.images, images, self.has_file_name_ids, annotated_file_names
            )

    def select_images(
        self, images: SceneGraphs, annotated_file_names: Mapping[str, str] = {}
    ) -> SpooledPredictions:
        """Return the predictions for those of `images` that the file has.

        The arguments are those of `match_image_ids`. The result has the ids of `images`, and boxes
        in pixels of the original images.
        """
        selected = SpooledPredictions(
            self.images.spool, is_triplet_list=self.images.is_triplet_list
        )
        for image_id, record_id in self.match_image_ids(images, annotated_file_names).items():
            index = images.index_by_id[image_id]
            image_file = images.images[index] or self.image_files.get(record_id)
            objects = replace(
                self.images.objects[record_id],
                ids=images.ids[[index]],
                sizes=images.sizes[[index]],
                images=np.array([image_file], object),
            )
            if self.resize_limits:
                with add_error_context(self.path, f"image {record_id}"):
                    objects = sgb_format.rescale_to_original_size(objects, *self.resize_limits)
            selected.objects[image_id] = objects
            selected.offsets[image_id] = self.images.offsets[record_id]
            if record_id in self.images.mask_offsets:
                selected.mask_offsets[image_id] = self.images.mask_offsets[record_id]
        return selected


@pause_garbage_collection()
def read_predictions(path: PathLike, vocabulary: Vocabulary | None = None) -> PredictionsFile:
    """Read a predictions file in the workbench's format, in SGB's or in Lu et al.'s.

    Args:
        path: The JSON file, or a .mat file.
        vocabulary: The names of the indices, for a file that does not list its own.

    Raises:
        WorkbenchError: The file is invalid. The message names the record.
    """
    path = Path(path).expanduser()
    if path.suffix.lower() == vrd_format.SUFFIX:
        return _read_vrd_file(path, vocabulary)
    if sgb_format.is_sgb_file(path):
        sgb_predictions = sgb_format.read_sgb_file(path)
        return PredictionsFile(
            path, task="sgdet", has_file_name_ids=True, **sgb_predictions._asdict()
        )
    document, records, has_triplets = _parse_file(path)
    with add_error_context(path, "at the top level"):
        vocabulary = _resolve_vocabulary(document, vocabulary)
        task = resolve_choice("task", document["task"], TASKS) if "task" in document else None
    # Late NMS can leave a box unlabelled. In a file without names, 0 is more likely a mistake.
    min_label = 0 if "classes" in document else 1
    is_factual = document.get("effect", "none").lower() == "none"
    file_names: dict[str, str] = {}  # by image id
    unscored_image_ids = []
    has_probabilities = True
    records = _collect_file_names(path, records, file_names)
    if has_triplets:
        lists = (_parse_triplet_record(path, record, vocabulary) for record in records)
        images, has_probabilities = spool_triplet_lists(path, lists, len(vocabulary.predicates))
    else:
        images = SpooledPredictions()
        for record in records:
            with add_error_context(path, f"image {record['id']}"):
                predictions = parse_image_record(record, vocabulary, min_label, is_factual)
            images.add_image(predictions, record.get("masks"))
            if "label_scores" not in record and len(predictions.objects.boxes):
                unscored_image_ids.append(record["id"])
    directory = resolve_path(path).parent
    image_files = {
        image_id: PhotoFile(str(directory / name))
        for image_id, name in file_names.items()
        if name and os.path.isfile(directory / name)
    }
    has_file_name_ids = all(get_stem(name) == image_id for image_id, name in file_names.items())
    with add_error_context(path):
        check_pixel_units(objects.boxes for objects in images.objects.values())
    return PredictionsFile(
        path,
        images,
        image_files,
        vocabulary,
        task,
        document.get("method"),
        tuple(unscored_image_ids),
        has_file_name_ids=has_file_name_ids,
        warnings=tuple(document.get("warnings", ())),
        has_probabilities=has_probabilities,
    )


def _read_vrd_file(path: Path, vocabulary: Vocabulary | None) -> PredictionsFile:
    with add_error_context(path, "at the top level"):
        vocabulary = _resolve_vocabulary({"images": []}, vocabulary)
    lists = vrd_format.iterate_triplet_lists(path, vocabulary)
    images, has_probabilities = spool_triplet_lists(path, lists, len(vocabulary.predicates))
    with add_error_context(path):
        check_pixel_units(objects.boxes for objects in images.objects.values())
    return PredictionsFile(
        path, images, {}, vocabulary, has_file_name_ids=True, has_probabilities=has_probabilities
    )


def _collect_file_names(
    path: Path, records: Iterable[ImageRecord], file_names: dict[str, str]
) -> Iterator[ImageRecord]:
    """Yield each record after checking that its id is new, and add its file to `file_names`."""
    seen_ids = set()
    for record in records:
        image_id = record["id"]
        if normalize_id(image_id) in seen_ids:
            raise WorkbenchError(f"{path}, image {image_id}: its id occurs twice.")
        seen_ids.add(normalize_id(image_id))
        file_names[image_id] = str(record.get("file", ""))
        yield record


def _parse_triplet_record(path: Path, record: ImageRecord, vocabulary: Vocabulary) -> TripletList:
    with add_error_context(path, f"image {record['id']}"):
        scores = record.get("predicate_scores")
        if isinstance(scores, list | np.ndarray) and len(scores):
            raise WorkbenchError("it has predicate_scores, but other images have triplet lists")
        return parse_triplet_record(record, vocabulary)


def _parse_file(path: Path) -> tuple[Document, Iterator[ImageRecord], bool]:
    """Parse the file once. The records are spooled, since the vocabulary may follow them.

    Returns:
        The top level, the records, and whether any record is a triplet list.
    """
    document = {}
    spool = SpoolFile()
    offsets = []
    has_triplets = False
    for key, index, value in iterate_json_members(path, "images"):
        if index is None:
            document[key] = value
        else:
            record = normalize_record(value)
            fields = validate_schema(path, record, ImageRecord, key, index)
            has_triplets |= is_triplet_record(fields)
            # Without boxes, the unknown keys are kept for `check_boxes_key`.
            offsets.append(spool.append_value(fields if "boxes" in fields else record | fields))
    if not has_triplets:
        with add_error_context(path):
            check_boxes_key(map(spool.read_value, offsets), PAIR_RECORD_KEYS)
    top_level = validate_schema(path, normalize_record(document), Document)
    return top_level, map(spool.read_value, offsets), has_triplets


def _resolve_vocabulary(document: Document, default: Vocabulary | None) -> Vocabulary:
    classes: Sequence[str] | None = document.get(
        "classes", default.classes[1:] if default else None
    )
    predicates = document.get("predicates", default.predicates[1:] if default else None)
    if classes is None or predicates is None:
        raise WorkbenchError("it does not name its classes and predicates, so give its dataset")
    # If the dataset's first real class has a name such as "background", so does the file's.
    if not (default and default.classes[1] == next(iter(classes), None)):
        classes = remove_background(classes)
    return Vocabulary.from_names(classes, remove_background(predicates))
