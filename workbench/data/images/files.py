"""Image files: decoding, headers, EXIF rotation and content signatures."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from PIL import ExifTags, Image, UnidentifiedImageError

from workbench.common.errors import WorkbenchError
from workbench.common.fingerprints import compute_file_digest, compute_fingerprint
from workbench.data.images.color import convert_to_srgb

IMAGE_SUFFIXES = {
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".png",
    ".tif",
    ".tiff",
    ".webp",
}
HEIF_SUFFIXES = {".heic", ".heif"}  # Pillow may lack a decoder; such files are reported
MAX_PIXEL_COUNT = 250_000_000  # the largest phone cameras produce 200 million
END_MARKERS = {"JPEG": b"\xff\xd9", "PNG": b"\x60\x82"}  # the last bytes of a complete file
EXIF_TRANSPOSES = {  # by the value of the EXIF orientation tag
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
READ_ERROR_PREFIX = "Cannot read the image "
_AXIS_SWAPPING_TRANSPOSES = {EXIF_TRANSPOSES[orientation] for orientation in (5, 6, 7, 8)}

# Pillow's default limit is lower, and it warns again whenever a larger image is cropped.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXEL_COUNT)
# Pillow warns about metadata that is ignored here. The filter is global, because images are opened
# in threads and `catch_warnings` is not thread-safe.
warnings.filterwarnings("ignore", module="PIL")


class LazyImage(Protocol):
    """An image that is decoded or rendered on demand."""

    def open(self) -> Image.Image:
        """Return the RGB image that the boxes refer to."""

    def compute_signature(self) -> str:
        """Return a string that changes whenever the result of `open` does."""


class ImageHeader(NamedTuple):
    """The metadata of an image file.

    Attributes:
        stored_size: The width and height of the stored pixels.
        transpose: The operation that makes them upright; None without an EXIF rotation.
    """

    stored_size: tuple[int, int]
    transpose: Image.Transpose | None

    @property
    def upright_size(self) -> tuple[int, int]:
        """The width and height after `transpose`."""
        swaps_axes = self.transpose in _AXIS_SWAPPING_TRANSPOSES
        return self.stored_size[::-1] if swaps_axes else self.stored_size


@dataclass(frozen=True, slots=True)
class PhotoFile:
    """An image file, which is decoded on demand.

    Attributes:
        path: The path of the file.
        upright: Apply the EXIF rotation, as an image viewer does. Otherwise the stored pixels are
            used, unless only the rotated image has the `stated` size.
        stated: The width and height in the annotations, if any.
    """

    path: str
    upright: bool = True
    stated: tuple[float, float] | None = None

    def open(self) -> Image.Image:
        """Decode the file to 8-bit sRGB, in the orientation that the boxes refer to.

        Raises:
            WorkbenchError: If the file is missing, corrupt or larger than `MAX_PIXEL_COUNT`.
        """
        with self._open_file() as image:
            image.load()
            header = _parse_header(image)
            rgb_image = convert_to_srgb(image)
            transpose = header.transpose if self.applies_transpose(header) else None
            return rgb_image if transpose is None else rgb_image.transpose(transpose)

    def read_header(self, check_complete: bool = False) -> ImageHeader:
        """Read the size and the EXIF rotation without decoding the pixels.

        Args:
            check_complete: Also detect truncation, by decoding a file without an end marker.

        Raises:
            WorkbenchError: If the file is missing, corrupt or larger than `MAX_PIXEL_COUNT`.
        """
        with self._open_file() as image:
            end_marker = END_MARKERS.get(image.format or "")
            if check_complete and _read_last_bytes(self.path) != end_marker:
                image.load()
            return _parse_header(image)

    def applies_transpose(self, header: ImageHeader) -> bool:
        """Return whether `open` rotates or flips the stored pixels."""
        matches_only_upright = header.stored_size != self.stated == header.upright_size
        return header.transpose is not None and (self.upright or matches_only_upright)

    def get_size(self, header: ImageHeader) -> tuple[int, int]:
        """Return the width and height of the result of `open`."""
        return header.upright_size if self.applies_transpose(header) else header.stored_size

    def compute_signature(self) -> str:
        """Return a signature of the file's content and of the rotation that `open` applies.

        It does not depend on the path or the modification time. A missing or unreadable file has
        a signature too, so that the error comes from `open`, where the pixels are needed.
        """
        try:
            digest = compute_file_digest(self.path)
        except OSError:
            return f"unreadable {self.path}"
        return f"{digest} {self.upright} {None if self.upright else self.stated}"

    def compute_legacy_signature(self) -> str:
        """Return the signature of version 0.2.0: the path, size and modification time."""
        try:
            status = os.stat(self.path)
            file_name = os.path.basename(self.path)
            signature = compute_fingerprint([(file_name, status.st_size, status.st_mtime_ns)])
        except OSError:
            signature = self.path
        return f"{os.path.abspath(self.path)} {signature} {self.upright} {self.stated}"

    @contextmanager
    def _open_file(self) -> Iterator[Image.Image]:
        """Open the file, and convert any error in the block to a WorkbenchError."""
        try:
            with Image.open(self.path) as image:
                if image.width * image.height > MAX_PIXEL_COUNT:
                    raise Image.DecompressionBombError
                yield image
            return
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            reason = f"it has more than the limit of {MAX_PIXEL_COUNT:,} pixels"
        except UnidentifiedImageError:
            reason = "it is damaged, or in no known image format"
        except Exception as error:  # Pillow's decoders raise almost any type on a corrupt file
            reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise WorkbenchError(f"{READ_ERROR_PREFIX}{self.path}: {reason}.")


def _parse_header(image: Image.Image) -> ImageHeader:
    if image.format == "TIFF":  # Pillow applies the orientation of a TIFF itself
        return ImageHeader(image.size, None)
    try:
        exif = Image.Image.getexif(image)  # the PNG subclass's `getexif` would decode the pixels
        transpose = EXIF_TRANSPOSES.get(exif.get(ExifTags.Base.Orientation, 1))
    except Exception:  # image viewers also ignore corrupt metadata
        transpose = None
    return ImageHeader(image.size, transpose)


def _read_last_bytes(path: str) -> bytes:
    with open(path, "rb") as file:
        file.seek(-2, os.SEEK_END)
        return file.read()
