"""The sizes and EXIF rotations of many image files, read once and cached."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from zlib import crc32

import numpy as np
from PIL import Image

from workbench.common.errors import WorkbenchError
from workbench.common.files import get_cache_root, write_atomically
from workbench.common.fingerprints import compute_fingerprint
from workbench.common.progress import create_progress_bar
from workbench.data.images.files import ImageHeader, PhotoFile

MIN_CACHED_COUNT = 2000  # fewer headers take less than 0.3 s to read
NO_ROTATION = -1
ROW_BYTES = 12  # int32 width, height and rotation
CHECKSUM_BYTES = 4


def read_headers(images: Sequence[PhotoFile]) -> list[ImageHeader | None]:
    """Return the header of each image file, or None where the file is unreadable.

    The headers of a long list are cached under the metadata of its files, so that loading a
    large dataset again opens no image.
    """
    if len(images) < MIN_CACHED_COUNT:
        return _read_files(images)
    key = compute_fingerprint([_get_file_status(image.path) for image in images])
    cache_path = get_cache_root() / "headers" / f"{key}.bin"
    if (headers := _read_cache(cache_path, len(images))) is None:
        headers = _read_files(images)
        with suppress(OSError, WorkbenchError):  # a full or read-only cache only costs time
            _write_cache(cache_path, headers)
    return [header or _read_file(image) for header, image in zip(headers, images, strict=True)]


def _read_files(images: Sequence[PhotoFile]) -> list[ImageHeader | None]:
    return [_read_file(image) for image in create_progress_bar(images, "Reading image sizes")]


def _read_file(image: PhotoFile) -> ImageHeader | None:
    with suppress(WorkbenchError):  # `Dataset.stats` and `PhotoFile.open` report the error
        return image.read_header()
    return None


def _get_file_status(path: str) -> tuple[object, ...]:
    """Return values that change with the file; the ctime cannot be restored after an edit."""
    try:
        status = os.stat(path)
    except OSError:
        return (path,)
    return path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _write_cache(path: Path, headers: Sequence[ImageHeader | None]) -> None:
    """Write int32 rows of width, height and rotation, followed by their CRC-32."""
    rows = []
    for header in headers:
        if header is None:
            rows.append((0, 0, NO_ROTATION))
        else:
            rotation = NO_ROTATION if header.transpose is None else int(header.transpose)
            rows.append((*header.stored_size, rotation))
    content = np.array(rows, "<i4").tobytes()
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content + crc32(content).to_bytes(CHECKSUM_BYTES))


def _read_cache(path: Path, image_count: int) -> list[ImageHeader | None] | None:
    """Return the cached headers, or None if the file is missing or corrupt."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    content, checksum = content[:-CHECKSUM_BYTES], content[-CHECKSUM_BYTES:]
    if len(content) != ROW_BYTES * image_count or crc32(content) != int.from_bytes(checksum):
        return None
    rows = np.frombuffer(content, "<i4").reshape(-1, 3)
    headers: list[ImageHeader | None] = []
    for width, height, rotation in rows.tolist():
        transpose = None if rotation == NO_ROTATION else Image.Transpose(rotation)
        headers.append(ImageHeader((width, height), transpose) if width else None)
    return headers
