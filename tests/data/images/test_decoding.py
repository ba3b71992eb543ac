"""Image files decode to the sRGB pixels that an image viewer shows."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

import workbench as wb
from workbench.data.images.files import MAX_PIXEL_COUNT

pytestmark = pytest.mark.filterwarnings("error")
GRADIENT = np.tile(np.linspace(0, 255, 32).round(), (16, 1))


def save_and_decode(path, image, **options):
    image.save(path, **options)
    decoded = wb.PhotoFile(str(path)).open()
    assert decoded.mode == "RGB"
    return np.asarray(decoded, int)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *(("a.JPG", mode) for mode in ("L", "RGB", "CMYK")),
        *(("a.png", mode) for mode in ("L", "LA", "P", "RGBA")),
        *(("a.tif", mode) for mode in ("L", "LA", "P", "RGBA", "CMYK", "LAB")),
        ("a.gif", "P"),
        ("a.webp", "RGBA"),
        ("a.bmp", "RGB"),
    ],
)
def test_color_modes_convert_to_rgb(tmp_path, name, mode):
    color = (102, 102, 102) if mode in ("L", "LA") else (204, 102, 51)
    image = Image.new("RGB", (16, 16), color).convert(mode)
    assert np.abs(save_and_decode(tmp_path / name, image) - color).max() <= 4


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.png", (GRADIENT * 257).astype("<u2")),
        ("a.tif", (GRADIENT * 257).astype(">u2")),
        ("a.tif", GRADIENT.astype("i4")),
        ("a.tif", (GRADIENT * 257).astype("i4")),
        ("a.tif", (GRADIENT * 2**23).astype("i4")),
        ("a.tif", (GRADIENT / 255).astype("f4")),
        ("a.tif", GRADIENT.astype("f4")),
        ("a.tif", (GRADIENT / 128 - 1).astype("f4")),
        ("a.tif", np.where(GRADIENT, GRADIENT / 255, np.nan).astype("f4")),
    ],
)
def test_bit_depths_scale_to_8_bits(tmp_path, name, values):
    assert (
        np.abs(
            save_and_decode(tmp_path / name, Image.fromarray(values)) - GRADIENT[..., None]
        ).max()
        <= 1
    )


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("a.png", "RGBA", {}),
        ("a.png", "LA", {}),
        ("a.webp", "RGBA", {}),
        ("a.gif", "P", {"transparency": 0}),
        ("a.png", "I;16", {"transparency": 0}),
    ],
)
def test_transparent_pixels_become_white(tmp_path, name, mode, options):
    assert (save_and_decode(tmp_path / name, Image.new(mode, (8, 8)), **options) == 255).all()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(9))
def test_exif_orientation_is_applied(tmp_path, suffix, orientation):
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[0x0112] = orientation
    image = Image.fromarray((GRADIENT * np.linspace(0.2, 1, 16)[:, None]).astype("u1")).convert(
        "RGB"
    )
    pixels = save_and_decode(path, image, exif=exif)
    image.info["exif"] = exif.tobytes()
    assert np.abs(pixels - ImageOps.exif_transpose(image)).mean() < 3
    file = wb.PhotoFile(str(path))
    assert file.get_size(file.read_header()) == pixels.shape[1::-1]
    assert not file.open().getexif()  # or a library would rotate it again


def test_icc_profile_is_applied_and_corrupt_metadata_is_ignored(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    red = Image.new("RGBA", (8, 8), (255, 0, 0, 255))
    for options, color in (
        ({"icc_profile": swapped}, (0, 0, 255)),
        ({"icc_profile": srgb}, (255, 0, 0)),
        ({"icc_profile": srgb[:99]}, (255, 0, 0)),
        ({"exif": b"Exif\0\0II*\0\xff\xff"}, (255, 0, 0)),
    ):
        assert np.abs(save_and_decode(tmp_path / "a.png", red, **options) - color).max() <= 2


def write_png_header(path, width, height):
    """Write a one-pixel PNG whose header declares the given size."""
    Image.new("1", (1, 1)).save(path)
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    return wb.PhotoFile(str(path))


def test_image_above_the_pixel_limit_is_rejected_before_decoding(tmp_path):
    assert write_png_header(tmp_path / "phone.png", 16320, 12240).read_header().stored_size == (
        16320,
        12240,
    )
    # These files hold no pixels, so an error after decoding would give another reason.
    for height in MAX_PIXEL_COUNT // 10_000 + 1, 10**6:
        with pytest.raises(wb.WorkbenchError, match=r"huge.png.*limit of 250,000,000 pixels"):
            write_png_header(tmp_path / "huge.png", 10_000, height).open()
