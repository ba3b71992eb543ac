"""Conversion of any color mode, bit depth and ICC profile to 8-bit sRGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import ExifTags, Image, ImageCms

COMMON_WHITE_LEVELS = (1, 255, 65535)
_UNSIGNED_SAMPLE_FORMAT = 1  # value of the TIFF tag SampleFormat
_WHITE_IS_ZERO = 0  # value of the TIFF tag PhotometricInterpretation


def convert_to_srgb(image: Image.Image) -> Image.Image:
    """Return `image` in 8-bit sRGB, composited on white and without metadata."""
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):  # `convert` would clip these modes, not scale them
        image = _convert_to_8_bits(image)
    is_grayscale = image.mode in ("1", "L", "LA")
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    color_mode = "CMYK" if image.mode == "CMYK" else "RGB"
    mode = "L" if is_grayscale else color_mode
    if isinstance(profile, bytes) and (transform := _build_srgb_transform(profile, mode)):
        image = transform.apply(image.convert(mode))
    image = image.convert("RGB")
    if alpha:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    image.info = {}  # so that no library applies the rotation or the profile again
    return image


def _convert_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale a single-channel image with 16-bit, 32-bit or float samples to mode "L"."""
    values = np.asarray(image)
    tags = getattr(image, "tag_v2", {})
    bit_depth = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
    if image.mode.startswith("I;16"):
        gray = (values >> (bit_depth - 8)).astype(np.uint8)
    else:
        sample_format = tags.get(ExifTags.Base.SampleFormat, (_UNSIGNED_SAMPLE_FORMAT,))[0]
        if image.mode == "I" and bit_depth == 32 and sample_format == _UNSIGNED_SAMPLE_FORMAT:
            values = values.view(np.uint32)  # Pillow stores unsigned samples as signed ones
        gray = _rescale_intensity(values.astype(np.float32))
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        gray = 255 - gray
    if (transparent_value := image.info.get("transparency")) is not None:
        gray[values == transparent_value] = 255
    return Image.fromarray(gray)


def _rescale_intensity(values: np.ndarray) -> np.ndarray:
    """Scale float32 samples to uint8.

    32-bit formats define no white level. It is the one of `COMMON_WHITE_LEVELS` that the maximum
    is near, or else the maximum.
    """
    is_finite = np.isfinite(values)
    low = float(np.min(values, where=is_finite, initial=0))
    high = float(np.max(values, where=is_finite, initial=0))
    for white_level in COMMON_WHITE_LEVELS:
        if white_level / 16 < high <= 1.1 * white_level and low >= -0.1 * white_level:
            low, high = 0, white_level
            break
    value_range = high - low or 1
    clipped = np.nan_to_num(values).clip(low, high)
    fractions = clipped / np.float64(value_range) - low / value_range
    return (255 * fractions).round().astype(np.uint8)


@lru_cache(maxsize=16)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform to sRGB; None if `profile` is sRGB or, as in viewers, corrupt."""
    try:
        source_profile = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "IEC61966-2" in ImageCms.getProfileDescription(source_profile):
            return None
        return ImageCms.buildTransform(source_profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None
