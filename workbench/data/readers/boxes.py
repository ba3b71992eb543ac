"""User-supplied boxes: JSON, COCO detections, CSV or YOLO labels. See docs/predicting.md."""

import logging
import os
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NotRequired

import numpy as np
from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict

from workbench.common.errors import WorkbenchError, format_list
from workbench.common.files import PathLike, read_json, resolve_path
from workbench.common.validation import validate_schema
from workbench.data.matching import compute_image_key, normalize_id
from workbench.data.parsing.arrays import check_boxes_key, normalize_record, parse_float_array
from workbench.data.parsing.coco_schema import CocoDetectionImage, CocoDetectionsFile
from workbench.data.parsing.columns import (
    COORDINATE_PATTERNS,
    CORNERS,
    IMAGE_ROLE_PATTERNS,
    TableHeader,
    compile_role_pattern,
)
from workbench.data.parsing.csv_files import parse_numeric_columns
from workbench.data.parsing.fields import add_error_context, get_annotated_size
from workbench.data.readers import yolo
from workbench.data.vocabulary import remove_background

logger = logging.getLogger("workbench")
BoxesLike = PathLike | list[Any] | dict[str, Any] | np.ndarray
Label = int | str | None  # A class index, a class name, or no label.
UNNAMED_IMAGE = ""  # The key of the only image of a file that names no image.
LABEL_ROLES = "label", "category", "name"  # The columns that may have labels, most likely first.


class BoxTableHeader(TableHeader):
    """The header of a table with one box per row."""

    ROLE_PATTERN = compile_role_pattern(
        IMAGE_ROLE_PATTERNS
        | {corner: f"(b?box)?({COORDINATE_PATTERNS[corner]})" for corner in CORNERS}
        | {
            "label": "labels?|(label|class|category)name",
            "category": "class|category",
            "name": "name",
            "score": "scores?|conf|confidence",
        }
    )


class BoxesRecord(TypedDict):
    """One image of a `BoxesFile`."""

    id: NotRequired[str]
    boxes: NotRequired[Any]  # Absent or null for an image without detections.
    labels: NotRequired[list[Label]]
    label_scores: NotRequired[Any]
    scores: NotRequired[Any]  # torchvision's name for `label_scores`.


@with_config(ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False))
class BoxesFile(TypedDict):
    """The workbench's JSON format for boxes, a subset of its predictions format."""

    images: list[BoxesRecord]
    classes: NotRequired[list[str]]


@dataclass
class ImageBoxes:
    """One image's boxes as they were read. The caller validates their values and lengths.

    Attributes:
        boxes: x1, y1, x2, y2 of each box.
        labels: The label of each box.
        scores: The confidence of each box.
        image_size: The width and height that the boxes refer to, or 0 if the file has none.
        is_normalized: Whether `boxes` are fractions of the upright image's size, and not pixels.
    """

    boxes: list[Any] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    scores: list[Any] = field(default_factory=list)
    image_size: tuple[float, float] = (0, 0)
    is_normalized: bool = False

    def add_box(self, box: Any, label: Label, score: Any) -> None:
        """Append one box."""
        self.boxes.append(box)
        self.labels.append(label)
        self.scores.append(score)


def read_boxes(
    boxes: BoxesLike, categories: PathLike | None
) -> tuple[object, dict[str, ImageBoxes]]:
    """Read boxes in any supported format.

    Args:
        boxes: A file, a directory of YOLO labels, the content of a JSON file, or an (N, 4) array
            or tensor of x1, y1, x2, y2 in pixels.
        categories: The file that names the classes of COCO detections or YOLO labels.

    Returns:
        The name of the source for messages, and the boxes by the source's name for their image.

    Raises:
        WorkbenchError: The input is invalid.
    """
    source: object = "boxes="
    content: Any = boxes.tolist() if hasattr(boxes, "tolist") else boxes
    if isinstance(content, str | os.PathLike):
        source = path = Path(content).expanduser()
        if yolo.detect_labels(path):
            return source, _read_yolo(path, resolve_path(categories) if categories else None)
        if path.suffix.lower() in (".csv", ".tsv", ".txt"):
            content = BoxTableHeader.from_file(path, None)
        else:
            content = read_json(path, object, normalize_record)
    if isinstance(content, list | tuple):
        content = {_infer_list_key(content): content}
    if isinstance(content, dict) and "annotations" in content:
        file = CocoDetectionsFile()
        if categories:
            file = read_json(resolve_path(categories), CocoDetectionsFile, normalize_record)
        file |= validate_schema(source, content, CocoDetectionsFile)
        return source, _convert_coco_detections(source, file)
    if categories:
        logger.warning("%s contains no COCO detections, so %s is ignored.", source, categories)
    if isinstance(content, BoxTableHeader):
        return source, _read_table(content)
    if isinstance(content, dict) and "boxes" in content:
        content = {"images": [content]}
    boxes_file = validate_schema(source, content, BoxesFile)
    with add_error_context(source):
        check_boxes_key(content["images"], BoxesRecord.__annotations__)
    return source, _convert_boxes_file(source, boxes_file)


def _infer_list_key(items: list[Any] | tuple[Any, ...]) -> str:
    """Return what a top-level list contains: COCO "annotations", "images" or "boxes"."""
    if not items:
        return "images"
    if not (isinstance(items[0], dict) and items[0]):
        return "boxes"
    return "annotations" if "bbox" in items[0] else "images"


def _parse_label(label: Label) -> Label:
    """Convert a numeric string to a class index, and an empty string to None."""
    if not isinstance(label, str):
        return label
    digits = label.strip().removesuffix(".0")
    if digits.isdecimal() and len(digits) < 10:
        return int(digits)
    return label.strip() or None


def _read_yolo(path: Path, categories_path: Path | None) -> dict[str, ImageBoxes]:
    classes = yolo.read_classes(path, categories_path)
    boxes_by_image = {}
    for name, boxes in yolo.read_labels(path, classes).items():
        boxes_by_image[name] = ImageBoxes(is_normalized=True)
        for box in boxes:
            boxes_by_image[name].add_box(box.corners, box.class_name, box.score)
    if not classes and any(entry.boxes for entry in boxes_by_image.values()):
        logger.warning(
            "%s does not name its classes, so the model predicts the labels of its boxes. To keep "
            "their labels, pass the data.yaml that names them with --categories.",
            path,
        )
    return boxes_by_image


def _convert_boxes_file(source: object, file: BoxesFile) -> dict[str, ImageBoxes]:
    class_names = dict(enumerate(remove_background(file.get("classes", [])), start=1))
    boxes_by_image: dict[str, ImageBoxes] = {}
    for record in file["images"]:
        image_id = normalize_id(record.get("id", UNNAMED_IMAGE))
        location = f"image {record['id']}" if "id" in record else "in its boxes"
        with add_error_context(source, location):
            if image_id in boxes_by_image:
                raise WorkbenchError("each image needs an id of its own")
            values = record.get("boxes")
            boxes = list(parse_float_array([] if values is None else values, "boxes", 4))
            labels = list(map(_parse_label, record.get("labels", [None] * len(boxes))))
            if class_names:
                labels = [_resolve_class_index(label, class_names) for label in labels]
        scores = record.get("label_scores", record.get("scores", [1] * len(boxes)))
        boxes_by_image[image_id] = ImageBoxes(boxes, labels, scores)
    return boxes_by_image


def _resolve_class_index(label: Label, class_names: dict[int, str]) -> Label:
    """Convert an index in the file's own class list to a name. Index 0 means no label."""
    if not isinstance(label, int):
        return label
    if label and label not in class_names:
        raise WorkbenchError(f"labels must run from 1 to {len(class_names)}; got {label}")
    return class_names.get(label)


def _convert_coco_detections(source: object, file: CocoDetectionsFile) -> dict[str, ImageBoxes]:
    detections = file["annotations"]
    class_names = {
        compute_image_key(category["id"]): category["name"]
        for category in file.get("categories", [])
    }
    if not class_names and any("category_id" in detection for detection in detections):
        logger.warning(
            "%s does not name its categories, so the model predicts the labels of its boxes. To "
            "keep their labels, pass the COCO file that names them with --categories.",
            source,
        )
    boxes_by_image: dict[str, ImageBoxes] = defaultdict(ImageBoxes)
    name_by_id = {}
    for image in file.get("images", []):  # A listed image without annotations has no detections.
        name = _get_image_name(image)
        name_by_id[normalize_id(image["id"])] = name
        boxes_by_image[name].image_size = get_annotated_size(image)
    name_by_key = {compute_image_key(image_id): name for image_id, name in name_by_id.items()}
    name_by_id = name_by_key | name_by_id

    for index, detection in enumerate(detections):
        label = None
        if class_names and "category_id" in detection:
            label = class_names.get(compute_image_key(detection["category_id"]))
            if label is None:
                raise WorkbenchError(
                    f"{source}, detection {index}: there is no category {detection['category_id']}."
                )
        if len(detection["bbox"]) != 4:
            raise WorkbenchError(
                f"{source}, detection {index}: bbox must be x, y, width and height; "
                f"got {len(detection['bbox'])} numbers."
            )
        image_id = normalize_id(detection["image_id"])
        key = image_id if image_id in name_by_id else compute_image_key(image_id)
        x, y, width, height = detection["bbox"]
        box = [x, y, x + width, y + height]
        boxes_by_image[name_by_id.get(key, image_id)].add_box(box, label, detection.get("score", 1))
    return boxes_by_image


def _get_image_name(image: CocoDetectionImage) -> str:
    file_name = image.get("file_name")
    return normalize_id(image["id"]) if file_name is None else file_name


def _read_table(header: BoxTableHeader) -> dict[str, ImageBoxes]:
    if not header.column_indices.keys() >= set(CORNERS):
        raise WorkbenchError(f"{header.path} has no header with the columns x1, y1, x2 and y2.")
    cells, line_numbers = header.read_cells(None)
    empty_column = [""] * len(line_numbers)
    image_role = next((role for role in ("file", "image") if any(cells.get(role, ()))), None)
    image_names = cells[image_role] if image_role else empty_column
    label_role, labels = _select_label_column(cells, len(line_numbers))
    if any(cells["x1"]):
        _warn_about_unused_columns(header, image_role, label_role)

    with add_error_context(header.path):
        columns = {role: cells.get(role, empty_column) for role in (*CORNERS, "score")}
        values = parse_numeric_columns(columns, line_numbers, header.delimiter)
        boxes = np.column_stack([values[corner] for corner in CORNERS])
        scores = np.nan_to_num(values["score"], nan=1)
        is_missing = np.isnan(boxes)
        # A row with only an image name denotes an image without detections.
        is_empty = is_missing.all(1) & np.array([label is None for label in labels], bool)
        incomplete_rows = np.flatnonzero(is_missing.any(1) & ~is_empty).tolist()
        if incomplete_rows:
            raise WorkbenchError(f"line {line_numbers[incomplete_rows[0]]}: a corner is missing.")
        if image_role and "" in image_names:
            line_number = line_numbers[image_names.index("")]
            raise WorkbenchError(f"line {line_number}: it names no image, and other lines do.")

    boxes_by_image: dict[str, ImageBoxes] = defaultdict(ImageBoxes)
    rows = zip(image_names, is_empty, boxes.tolist(), labels, scores.tolist(), strict=True)
    for image_name, is_row_empty, box, label, score in rows:
        entry = boxes_by_image[normalize_id(image_name)]
        if not is_row_empty:
            entry.add_box(box, label, score)
    return boxes_by_image


def _select_label_column(
    cells: dict[str, list[str]], row_count: int
) -> tuple[str | None, list[Label]]:
    """Return the role of the column that has the labels, or None, and the label of each row."""
    parse_label = cache(_parse_label)
    columns = [
        (role, list(map(parse_label, cells[role])))
        for role in LABEL_ROLES
        if any(cells.get(role, ()))
    ]
    # Beside a column of names, a column of indices refers to another model's classes.
    for role, labels in columns:
        if any(isinstance(label, str) for label in labels):
            return role, labels
    return columns[0] if columns else (None, [None] * row_count)


def _warn_about_unused_columns(
    header: BoxTableHeader, image_role: str | None, label_role: str | None
) -> None:
    """Warn if there is no image or label column, and an unused column may be meant as one."""
    missing_roles = [
        name for name, role in (("image", image_role), ("label", label_role)) if role is None
    ]
    used_roles = {*CORNERS, "score", image_role, label_role}
    used_indices = {index for role, index in header.column_indices.items() if role in used_roles}
    unused_names = [
        name for index, name in enumerate(header.column_names) if name and index not in used_indices
    ]
    if missing_roles and unused_names:
        logger.warning(
            "%s has no %s column. Ignored columns: %s.",
            header.path,
            " or ".join(missing_roles),
            format_list(unused_names),
        )
