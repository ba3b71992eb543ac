"""YOLO label files: one text file for each image, with one normalized box on each line."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, NotRequired

import yaml
from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict

from workbench.common.errors import WorkbenchError
from workbench.common.validation import validate_schema
from workbench.data.images.index import list_files
from workbench.data.parsing.arrays import MAX_NORMALIZED_COORDINATE

CLASS_FILE = "classes.txt"  # labelImg and CVAT write it beside the label files.
_LABEL_LINE_PATTERN = re.compile(r"\s*[-+.\deE]+(\s+[-+.\deE]+){4,}\s*")


class YoloBox(NamedTuple):
    """One line of a label file.

    Attributes:
        corners: x1, y1, x2, y2 as fractions of the upright image's width and height.
        class_name: The name of the class, or None if no class list was given.
        score: The confidence, or 1 if the line has none.
    """

    corners: list[float]
    class_name: str | None
    score: float


@with_config(ConfigDict(coerce_numbers_to_str=True))
class YoloDataConfig(TypedDict):
    """The keys of data.yaml that describe the labels."""

    names: dict[int, str] | list[str]
    nc: NotRequired[int]
    kpt_shape: NotRequired[tuple[int, int]]


@dataclass(frozen=True)
class YoloClasses:
    """The content of a data.yaml or of a class list.

    Attributes:
        path: The file.
        names: The class names by index, from 0.
        keypoint_value_count: The number of values between the box and the confidence in a line.
    """

    path: Path
    names: dict[int, str]
    keypoint_value_count: int = 0


def detect_labels(path: Path) -> bool:
    """Return whether `path` is a directory, or a .txt file that is empty or starts with a label."""
    if path.is_dir():
        return True
    if path.suffix.lower() != ".txt":
        return False
    lines = [line for line in _read_text(path).splitlines() if line.strip()]
    return not lines or _LABEL_LINE_PATTERN.fullmatch(lines[0]) is not None


def read_classes(labels_path: Path, categories_path: Path | None) -> YoloClasses | None:
    """Read the class names.

    Args:
        labels_path: A label file, or a directory of label files.
        categories_path: A data.yaml or a text file of names; by default, the classes.txt beside
            the label files.

    Returns:
        The classes, or None if `categories_path` is None and there is no classes.txt.
    """
    directory = labels_path if labels_path.is_dir() else labels_path.parent
    path = categories_path or directory / CLASS_FILE
    if not categories_path and not path.is_file():
        return None
    text = _read_text(path)
    if path.suffix.lower() in (".txt", ".names"):
        return YoloClasses(path, dict(enumerate(map(str.strip, text.rstrip().splitlines()))))
    try:  # BaseLoader keeps names such as "on" and "007" as strings.
        config = validate_schema(path, yaml.load(text, yaml.BaseLoader), YoloDataConfig)
    except (yaml.YAMLError, RecursionError) as error:
        raise WorkbenchError(f"{path} is not valid YAML: {' '.join(str(error).split())}.") from None
    names = config["names"]
    if config.get("nc", len(names)) != len(names):
        raise WorkbenchError(f"{path} has nc={config['nc']} and {len(names)} names.")
    keypoint_count, keypoint_width = config.get("kpt_shape", (0, 0))
    name_by_index = names if isinstance(names, dict) else dict(enumerate(names))
    return YoloClasses(path, name_by_index, keypoint_count * keypoint_width)


def read_labels(path: Path, classes: YoloClasses | None) -> dict[str, list[YoloBox]]:
    """Read one label file, or all label files below a directory.

    Returns:
        The boxes by each file's stem, or by its relative path if several files share the stem.
    """
    candidates = list(map(Path, list_files(path, suffixes={".txt"}))) if path.is_dir() else [path]
    files = [
        file
        for file in candidates
        if file.name.lower() != CLASS_FILE
        and not (classes and file.name == classes.path.name and file.samefile(classes.path))
    ]
    stem_counts = Counter(file.stem for file in files)
    boxes_by_name = {}
    for file in files:
        name = file.stem if stem_counts[file.stem] == 1 else file.relative_to(path).as_posix()
        boxes_by_name[name] = _read_file(file, classes)
    return boxes_by_name


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError:
        raise WorkbenchError(f"{path} is not UTF-8 text.") from None
    except OSError as error:
        raise WorkbenchError(f"Cannot read {path}: {error.strerror}.") from None


def _read_file(path: Path, classes: YoloClasses | None) -> list[YoloBox]:
    boxes = []
    for line_number, line in enumerate(_read_text(path).splitlines(), 1):
        try:
            if line.strip():
                boxes.append(_parse_line(line, classes))
        except WorkbenchError as error:
            raise WorkbenchError(f"{path}, line {line_number}: {error}.") from None
    return boxes


def _parse_line(line: str, classes: YoloClasses | None) -> YoloBox:
    """Parse a class index, then a center and size or a polygon, then an optional confidence."""
    try:
        class_index, *values = map(float, line.split())
    except ValueError:
        class_index, values = 0, []
    if len(values) < 4 or not (class_index.is_integer() and all(map(math.isfinite, values))):
        raise WorkbenchError(f"expected a class index and at least 4 numbers, got {line[:60]!r}")
    if classes:
        del values[4 : 4 + classes.keypoint_value_count]
        if class_index not in classes.names:
            raise WorkbenchError(f"{classes.path} has no name for the class {class_index:g}")
    score = values.pop() if len(values) % 2 else 1.0
    if max(map(abs, values)) > MAX_NORMALIZED_COORDINATE:
        raise WorkbenchError("coordinates must be fractions of the image's width and height")
    if len(values) == 4:
        x, y, width, height = values
        corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    else:
        corners = [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
    return YoloBox(corners, classes.names[int(class_index)] if classes else None, score)
