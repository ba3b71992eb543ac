"""The COCO record types, shared by the COCO-SG, RelTR, caption and box readers.

A record type has no pydantic configuration of its own. It inherits that of the file type which
contains it.
"""

from typing import Annotated, Any, NotRequired

from pydantic import BeforeValidator, ConfigDict, Field, with_config
from typing_extensions import TypedDict

from workbench.data.parsing.fields import LENIENT_CONFIG, Box, Length, flatten_box
from workbench.data.vocabulary import BACKGROUND, normalize_spelling

BACKGROUND_NAMES = BACKGROUND, "no relation"
# The id as it is written: 17 becomes "17", and 17.0 becomes "17.0". Compare with `normalize_id`.
CocoId = Annotated[str, Field(coerce_numbers_to_str=True)]


def starts_with_background(names: list[str]) -> bool:
    """Return whether the first entry of a list of category names is the background."""
    return bool(names) and normalize_spelling(names[0]) in BACKGROUND_NAMES


def _convert_names_to_categories(categories: Any) -> Any:
    """Convert a list of names to categories. Ids start at 1, or at 0 with the background."""
    if not (isinstance(categories, list) and all(isinstance(name, str) for name in categories)):
        return categories
    first_id = 0 if starts_with_background(categories) else 1
    return [{"id": index, "name": name} for index, name in enumerate(categories, first_id)]


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


class CocoCategory(TypedDict):
    """An object class or a predicate."""

    id: CocoId
    name: str


class CocoImageReference(TypedDict):
    """The fields that identify an image."""

    id: CocoId
    file_name: NotRequired[str | None]


class CocoImage(CocoImageReference):
    """An image, with its size in pixels."""

    width: NotRequired[Length | None]
    height: NotRequired[Length | None]


class CocoDetectionImage(CocoImageReference):
    """An image as a detector saw it. A width or height below 1, such as -1, means unknown."""

    width: NotRequired[float]
    height: NotRequired[float]


class CocoAnnotation(TypedDict):
    """A ground-truth box."""

    image_id: CocoId
    category_id: CocoId
    bbox: Box  # x, y, width, height in pixels.


class CocoSceneGraphAnnotation(CocoAnnotation):
    """A ground-truth box with the id by which relations refer to it."""

    id: CocoId


class CocoRelation(TypedDict):
    """A relation between two annotations of one image."""

    image_id: CocoId
    subject_id: CocoId
    object_id: CocoId
    predicate_id: CocoId


class CocoDetection(TypedDict):
    """A detected box, as in a COCO results file."""

    image_id: CocoId
    bbox: Annotated[list[float], BeforeValidator(flatten_box)]  # x, y, width, height in pixels.
    category_id: NotRequired[CocoId]
    score: NotRequired[float]


class CocoCaption(TypedDict):
    """One caption of an image, or a list of captions."""

    image_id: CocoId
    caption: Annotated[list[str], BeforeValidator(_wrap_in_list)]


@with_config(LENIENT_CONFIG)
class CocoInstancesFile(TypedDict):
    """An object detection annotation file."""

    images: list[CocoImage]
    annotations: list[CocoAnnotation]
    categories: list[CocoCategory]


@with_config(LENIENT_CONFIG)
class CocoSceneGraphFile(TypedDict):
    """A COCO-SG file: object detection annotations with relations."""

    images: list[CocoImage]
    annotations: list[CocoSceneGraphAnnotation]
    categories: list[CocoCategory]
    rel_annotations: list[CocoRelation]
    rel_categories: Annotated[list[CocoCategory], BeforeValidator(_convert_names_to_categories)]


@with_config(ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False))
class CocoDetectionsFile(TypedDict, total=False):
    """A detector's output, or the file that lists the images and categories of that output."""

    annotations: list[CocoDetection]
    images: list[CocoDetectionImage]
    categories: list[CocoCategory]


class CocoCaptionsFile(TypedDict):
    """A caption annotation file."""

    annotations: list[CocoCaption]
    images: NotRequired[list[CocoImageReference] | None]
