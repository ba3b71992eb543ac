"""The images that `predict` takes: files, directories, videos and images in memory."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count, groupby
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from workbench.common.errors import WorkbenchError
from workbench.common.extras import import_extra
from workbench.common.files import PathLike
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.data.images.files import LazyImage, PhotoFile
from workbench.data.images.memory import copy_memory_images, is_memory_image
from workbench.data.images.video import DEFAULT_FRAME_INTERVAL, VIDEO_SUFFIXES, sample_frames
from workbench.data.load import load_photos

ImageInput = PathLike | Image.Image | Array | Tensor
type ImageInputs = ImageInput | Iterable[ImageInputs]


@dataclass(frozen=True)
class UnreadableVideo:
    """A `LazyImage` in place of a video's frames, which is reported like an unreadable image."""

    message: str

    def open(self) -> Image.Image:
        """Raise the `WorkbenchError` of the video."""
        raise WorkbenchError(self.message)

    def compute_signature(self) -> str:
        """Return the error message."""
        return self.message


def open_images(*inputs: ImageInputs, frame_interval: float | None = None) -> SceneGraphs:
    """List images as scene graphs without boxes, in the order of `inputs`.

    Args:
        *inputs: Image files, directories of them, video files, PIL images, arrays, tensors, or
            lists of these. `copy_memory_images` gives the layouts of arrays and tensors.
        frame_interval: The seconds between the sampled frames of a video. None is 1.

    Returns:
        The images. Files have the ids of `load_photos`, a frame has an id such as
        "clip@00:01:02.500", and the images in memory are "image-0", "image-1" and so on.

    Raises:
        WorkbenchError: If an input is invalid, or there is no image.
    """
    if frame_interval is not None and not 0 <= frame_interval < math.inf:
        raise WorkbenchError(f"frame_interval must be 0 or more seconds; got {frame_interval}.")
    # Each image is copied before the next is produced, since a generator may reuse its buffer.
    items: list[Any] = []
    for index, item in enumerate(_flatten_inputs(inputs)):
        items += [item] if _is_path(item) else copy_memory_images(item, f"input {index}")
    paths = [item for item in items if _is_path(item)]
    files = load_photos(*paths) if paths else SceneGraphs.create_empty()
    if frame_interval is not None and not any(map(_is_video, files.images)):
        raise WorkbenchError(f"frame_interval={frame_interval} requires a video file.")
    interval = DEFAULT_FRAME_INTERVAL if frame_interval is None else frame_interval
    file_ids = dict(zip(files.images, files.ids, strict=True))
    reserved_ids = {*files.ids}
    memory_ids = (name for index in count() if (name := f"image-{index}") not in reserved_ids)
    images: dict[str, LazyImage] = {}
    for is_path, group in groupby(items, _is_path):
        if is_path:
            group_paths = [*group]
            for file in (files if group_paths == paths else load_photos(*group_paths)).images:
                images.update(_expand_file(file_ids[file], file, interval))
        else:
            images.update((next(memory_ids), image) for image in group)
    if not images:
        raise WorkbenchError("No image was given. Pass an image file, or a directory of images.")
    return SceneGraphs.from_arrays([*images], [0] * len(images), [], [], images=[*images.values()])


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_video(file: PhotoFile) -> bool:
    return Path(file.path).suffix.lower() in VIDEO_SUFFIXES


def _flatten_inputs(inputs: Iterable[Any]) -> Iterator[Any]:
    for value in inputs:
        if _is_path(value) or is_memory_image(value):
            yield value
        elif isinstance(value, Iterable) and not isinstance(value, bytes | bytearray | Mapping):
            yield from _flatten_inputs(value)
        else:
            raise WorkbenchError(
                "An image must be a path, a PIL image, a NumPy array or a torch tensor; got "
                f"{type(value).__name__}."
            )


def _expand_file(image_id: str, file: PhotoFile, interval: float) -> dict[str, LazyImage]:
    """Return an image file, or the sampled frames of a video file, by id."""
    if not _is_video(file):
        return {image_id: file}
    import_extra("av", "video")  # unlike a damaged file, this stops the job
    try:
        frames = sample_frames(file.path, interval)
    except WorkbenchError as error:
        return {image_id: UnreadableVideo(str(error))}
    return {f"{image_id}@{frame.format_time()}": frame for frame in frames}
