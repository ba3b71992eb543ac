"""Images that are already in memory: PIL images, NumPy arrays and torch tensors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from workbench.common.errors import WorkbenchError
from workbench.common.fingerprints import compute_fingerprint
from workbench.common.ragged import Array
from workbench.data.images.color import convert_to_srgb
from workbench.data.images.files import MAX_PIXEL_COUNT, LazyImage

CHANNEL_COUNTS = 1, 3, 4  # grayscale, RGB and RGBA
RANGE_TOLERANCE = 1e-3  # for the rounding errors of a float image
LAYOUTS = "(H, W), (H, W, C), (C, H, W), (B, H, W, C) or (B, C, H, W), with C = 1, 3 or 4"


@dataclass(frozen=True, eq=False)
class MemoryImage:
    """A `LazyImage` that needs no decoding.

    Attributes:
        pixels: The upright 8-bit RGB image, which must not be modified.
        source: The image that `pixels` was decoded from, if any. It gives the signature.
    """

    pixels: Image.Image
    source: LazyImage | None = None

    def open(self) -> Image.Image:
        """Return `pixels`."""
        return self.pixels

    def compute_signature(self) -> str:
        """Return the signature of `source`, or else a hash of the pixels."""
        if self.source is not None:
            return self.source.compute_signature()
        return compute_fingerprint(self.pixels.size, np.asarray(self.pixels))


def is_memory_image(value: object) -> bool:
    """Return whether `value` is a PIL image, a tensor, or an array of other than file names."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "OU"
    return isinstance(value, Image.Image) or hasattr(value, "__torch_function__")


def copy_memory_images(value: Any, name: str) -> list[MemoryImage]:
    """Copy an image or a batch to 8-bit sRGB, so that the caller can reuse its buffer.

    Args:
        value: A PIL image, whose EXIF rotation is applied; or an array or tensor in one of
            `LAYOUTS`, in RGB order, as uint8 or as floats from 0 to 1.
        name: What error messages call `value`.

    Raises:
        WorkbenchError: If the layout, the dtype or the range of values is invalid or ambiguous.
    """
    if isinstance(value, Image.Image):
        _check_size(*value.size, name)
        try:
            return [MemoryImage(convert_to_srgb(ImageOps.exif_transpose(value)))]
        except Exception as error:  # Pillow decodes lazily, and raises almost any type
            raise WorkbenchError(f"Cannot read {name}, a PIL image: {error}.") from error
    if not isinstance(value, np.ndarray):
        tensor = value.detach().cpu()
        value = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    batch = _convert_to_channels_last(value, name)
    _check_size(batch.shape[2], batch.shape[1], name)
    arrays = (_convert_to_uint8(array, name) for array in batch)
    images = (Image.fromarray(x[..., 0] if x.shape[2] == 1 else x) for x in arrays)
    return [MemoryImage(convert_to_srgb(image)) for image in images]


def _check_size(width: int, height: int, name: str) -> None:
    if not 0 < width * height <= MAX_PIXEL_COUNT:
        raise WorkbenchError(
            f"{name} must have from 1 to {MAX_PIXEL_COUNT:,} pixels; got {width} × {height}."
        )


def _convert_to_channels_last(array: Array, name: str) -> Array:
    """Return a (B, H, W, C) view. The channel axis is the only one with a channel count."""
    if array.ndim == 2:
        return array[None, :, :, None]
    is_first = is_last = False
    if array.ndim in (3, 4):
        is_first, is_last = array.shape[-3] in CHANNEL_COUNTS, array.shape[-1] in CHANNEL_COUNTS
    if is_first and is_last:
        raise WorkbenchError(
            f"The layout of {name} is ambiguous: the shape {array.shape} fits both channels first "
            "and channels last. Pass a PIL image."
        )
    if not is_first and not is_last:
        raise WorkbenchError(f"{name} must have the shape {LAYOUTS}; got {array.shape}.")
    batch = array[None] if array.ndim == 3 else array
    return np.moveaxis(batch, 1, 3) if is_first else batch


def _convert_to_uint8(array: Array, name: str) -> Array:
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind != "f":
        raise WorkbenchError(
            f"{name} has the dtype {array.dtype}, whose white level is ambiguous. Convert it to "
            "uint8 from 0 to 255, or to floats from 0 to 1."
        )
    low, high = float(array.min()), float(array.max())
    if not -RANGE_TOLERANCE <= low <= high <= 1 + RANGE_TOLERANCE:  # also rejects NaN
        raise WorkbenchError(
            f"The floats of {name} must be from 0 to 1; got {low:g} to {high:g}. Divide 8-bit "
            "values by 255, undo any normalization by a mean and a standard deviation, or clip."
        )
    scaled = array.astype(np.float32).clip(0, 1) * 255
    return scaled.round().astype(np.uint8)
