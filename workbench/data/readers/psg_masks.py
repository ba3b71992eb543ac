"""The ground-truth masks of a PSG dataset, which are read only to score predicted masks."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NotRequired, Self

import numpy as np
from PIL import Image
from pydantic import Field, with_config
from typing_extensions import TypedDict

from workbench.common.errors import WorkbenchError, format_list
from workbench.common.files import read_json
from workbench.common.ragged import Array
from workbench.data.dataset import Dataset
from workbench.data.matching import normalize_id
from workbench.data.parsing.fields import LENIENT_CONFIG
from workbench.data.readers.base import DatasetDirectory
from workbench.data.readers.psg import find_annotation_files
from workbench.data.readers.recipe import Recipe

BOXES_HINT = "To match by boxes instead, pass --overlap boxes."


class PsgSegment(TypedDict):
    """A segment. Its pixels are those of the PNG file where R + 256 G + 65536 B equals `id`."""

    id: Annotated[int, Field(ge=0, lt=1 << 24)]


class PsgMaskRecord(TypedDict):
    """The keys of an image that describe its masks, in the order of its boxes."""

    image_id: str
    pan_seg_file_name: NotRequired[str | None]
    segments_info: NotRequired[list[PsgSegment] | None]


@with_config(LENIENT_CONFIG)
class PsgMaskFile(TypedDict):
    """The part of psg.json that describes the masks."""

    data: list[PsgMaskRecord]


@dataclass(frozen=True)
class PanopticMasks:
    """The panoptic segmentations of a PSG dataset.

    Attributes:
        path: The annotation file.
        records: Its records, by image id.
        root_directories: The directories in which a `pan_seg_file_name` is looked up.
    """

    path: Path
    records: dict[str, PsgMaskRecord]
    root_directories: tuple[Path, ...]

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        """Read the segment ids from the file of `dataset`.

        Raises:
            WorkbenchError: The dataset is not in PSG's format, or its file is invalid.
        """
        if dataset.format != "PSG" or dataset.path is None:
            raise WorkbenchError(
                f"Matching by masks needs a dataset in PSG's format, and {dataset.title} has the "
                f"format {dataset.format!r}. {BOXES_HINT}"
            )
        [path] = find_annotation_files(DatasetDirectory(Recipe.from_path(dataset.path).data))
        records = read_json(path, PsgMaskFile)["data"]
        directories = [dataset.images, dataset.images.parent] if dataset.images else []
        directories += [path.parent, path.parent / "coco", path.parent.parent / "coco"]
        return cls(
            path,
            {normalize_id(record["image_id"]): record for record in records},
            tuple(dict.fromkeys(directories)),
        )

    def read_segments(self, image_id: str, box_count: int) -> tuple[Array, Array]:
        """Read one image's segmentation.

        Args:
            image_id: The image.
            box_count: The number of its boxes in the dataset.

        Returns:
            The (height, width) segment id of each pixel, and the (box_count,) id of each box.

        Raises:
            WorkbenchError: The PNG file is missing or unreadable, or the boxes lack segments.
        """
        record = self.records[image_id]
        location = f"{self.path}, image {image_id}"
        file_name = record.get("pan_seg_file_name")
        segments = record.get("segments_info") or []
        if not file_name:
            raise WorkbenchError(f"{location}: it lacks pan_seg_file_name. {BOXES_HINT}")
        if len(segments) != box_count:
            raise WorkbenchError(
                f"{location}: segments_info has {len(segments)} segments for the {box_count} boxes "
                f"that are scored. {BOXES_HINT}"
            )
        candidates = (root / file_name.replace("\\", "/") for root in self.root_directories)
        png_path = next((path for path in candidates if path.is_file()), None)
        if png_path is None:
            raise WorkbenchError(
                f"{location}: {file_name} is in none of {format_list(self.root_directories)}. Pass "
                f"the COCO directory with --images. {BOXES_HINT}"
            )
        try:
            with Image.open(png_path) as image:
                colors = np.asarray(image.convert("RGB"), np.int32)
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise WorkbenchError(f"{location}: cannot read {png_path}: {error}.") from None
        pixel_ids = colors[..., 0] | colors[..., 1] << 8 | colors[..., 2] << 16
        return pixel_ids, np.array([segment["id"] for segment in segments], np.int32)
