"""Which EXIF orientation and which file an annotation refers to, for any number of images."""

import json

import numpy as np
import pytest
from PIL import Image

import workbench as wb
from tests.support.builders import VOCABULARY
from tests.support.dataset_files import (
    CSV_HEADER,
    IMAGE_SIZE,
    build_coco_files,
    build_table_files,
    build_vg150_files,
    build_vrd_files,
    write_files,
    write_image,
)
from workbench.data.images import headers
from workbench.data.load import read_dataset
from workbench.runs.user_boxes import attach_user_boxes

UPRIGHT_SIZE = IMAGE_SIZE[::-1]
TALL_ROW = "7.jpg,man,on,horse,20,10,40,500,5,30,70,90"
WIDE_ROW = "7.jpg,man,on,horse,20,10,500,50,5,30,70,90"
NORMALIZED_ROW = "7.jpg,man,on,horse,.2,.1,.9,.9,.1,.3,.7,.9"


def build_sized_table(row, size):
    return build_table_files(f"{row},{size[0]},{size[1]}", header=f"{CSV_HEADER},width,height")


def build_tall_vrd():
    files = build_vrd_files()
    for relation in files["annotations_test.json"]["7.jpg"]:
        relation["subject"]["bbox"][1] = 500
    return files


def get_first_image(dataset):
    return next(iter(dataset.stored.values()))[0]


@pytest.mark.parametrize(
    ("files", "options", "expected_size"),
    [
        (build_vrd_files(), {}, IMAGE_SIZE),
        (build_tall_vrd(), {}, UPRIGHT_SIZE),
        (build_coco_files(), {}, IMAGE_SIZE),
        (build_coco_files(UPRIGHT_SIZE), {}, UPRIGHT_SIZE),
        (build_coco_files((128, 256)), {}, UPRIGHT_SIZE),
        (build_coco_files(UPRIGHT_SIZE), {"orientation": "stored"}, IMAGE_SIZE),
        (build_vg150_files(UPRIGHT_SIZE), {}, UPRIGHT_SIZE),
        (build_table_files(TALL_ROW), {}, UPRIGHT_SIZE),
        (build_table_files(WIDE_ROW), {}, IMAGE_SIZE),
        (build_table_files(), {"orientation": "Upright"}, UPRIGHT_SIZE),
        (build_table_files(), {"orientation": "stored"}, IMAGE_SIZE),
        (build_table_files(NORMALIZED_ROW), {"orientation": "upright"}, UPRIGHT_SIZE),
        (build_sized_table(TALL_ROW, IMAGE_SIZE), {}, UPRIGHT_SIZE),
        (build_sized_table(WIDE_ROW, UPRIGHT_SIZE), {}, IMAGE_SIZE),
    ],
)
def test_orientation_is_inferred_from_the_annotation(tmp_path, files, options, expected_size):
    write_image(tmp_path / "7.jpg", orientation=6)
    image = get_first_image(wb.load_dataset(write_files(tmp_path, files), **options))
    assert image.images[0].open().size == expected_size
    assert (image.boxes[:, 2:] <= expected_size).all()


@pytest.mark.parametrize(
    ("files", "orientation"),
    [
        (build_table_files(), 6),
        (build_table_files(NORMALIZED_ROW), 6),
        (build_coco_files(), 3),
        (build_coco_files(), 2),
    ],
)
def test_ambiguous_orientation_is_rejected(tmp_path, files, orientation):
    write_image(tmp_path / "7.jpg", orientation=orientation)
    with pytest.raises(wb.WorkbenchError, match=r"1 of the images \(7\).*--orientation"):
        wb.load_dataset(write_files(tmp_path, files))


def test_read_dataset_uses_stored_pixels_for_an_ambiguous_orientation(tmp_path):
    write_image(tmp_path / "7.jpg", orientation=6)
    dataset = read_dataset(write_files(tmp_path, build_table_files()), None, {})
    assert get_first_image(dataset).images[0].open().size == IMAGE_SIZE
    assert "fit either orientation, used as stored: 1 (7)" in dataset.warnings[0]


@pytest.mark.parametrize("image_count", [3, 2001])
def test_orientation_does_not_depend_on_the_image_count(tmp_path, image_count):
    content = write_image(tmp_path / "0.jpg", (200, 100), orientation=6).read_bytes()
    write_files(tmp_path, {f"{index}.jpg": content for index in range(image_count)})
    rows = [f"{index}.jpg,man,on,horse,20,10,40,190,5,30,70,90" for index in range(image_count)]
    dataset = wb.load_dataset(write_files(tmp_path, build_table_files(*rows)))
    images = wb.SceneGraphs.concat([*dataset.stored.values()])
    assert sum(image.upright for image in images.images) == image_count
    with pytest.raises(wb.WorkbenchError, match="--orientation"):
        wb.load_dataset(
            write_files(tmp_path, build_table_files(*rows[1:], rows[0].replace("190", "50")))
        )


def test_header_cache_handles_edited_images_and_corruption(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(headers, "MIN_CACHED_COUNT", 1)
    images = [
        wb.PhotoFile(str(write_image(tmp_path / f"{orientation}.jpg", orientation=orientation)))
        for orientation in (1, 2, 6)
    ]
    expected = [image.read_header() for image in images]
    assert headers.read_headers(images) == expected
    with monkeypatch.context() as patch:
        patch.delattr(Image, "open")
        assert headers.read_headers(images) == expected
    [cache_path] = (tmp_path / "cache" / "headers").iterdir()
    cache_path.write_bytes(b"\1" + cache_path.read_bytes()[1:])
    assert headers.read_headers(images) == expected
    write_image(tmp_path / "1.jpg", (30, 20))
    (tmp_path / "2.jpg").write_bytes(b"no image")
    assert headers.read_headers(images) == [((30, 20), None), None, expected[2]]


@pytest.mark.parametrize(("corner", "upright"), [((40, 50), 1), ((40, 500), 1), ((500, 50), 0)])
def test_user_boxes_are_upright_unless_they_fit_only_the_stored_image(tmp_path, corner, upright):
    images = wb.load_photos(write_image(tmp_path / "7.jpg", orientation=6))
    assert attach_user_boxes(images, [[1, 2, *corner]], VOCABULARY).images[0].upright == upright


def test_image_does_not_resolve_to_a_file_of_another_directory(tmp_path):
    write_image(tmp_path / "a" / "7.jpg")
    rows = [f"{directory}/{WIDE_ROW}" for directory in "ba"]
    dataset = wb.load_dataset(write_files(tmp_path, build_table_files(*rows)), test_share=0)
    graphs = dataset.stored["train"]
    assert dict(zip(graphs.ids, graphs.has_image, strict=True)) == {"b/7.jpg": 0, "a/7.jpg": 1}


def test_image_does_not_resolve_to_a_file_of_another_split(tmp_path):
    [content] = build_coco_files().values()
    write_files(
        tmp_path, {f"{split}/_annotations.coco.json": content for split in ("train", "test")}
    )
    write_image(tmp_path / "train" / "7.jpg")
    write_image(tmp_path / "test" / "8.jpg")
    assert wb.load_dataset(tmp_path).stats()["photos"] == {"train": 1, "test": 0}
    (tmp_path / "train" / "_annotations.coco.json").unlink()  # As after the data is split again.
    assert wb.load_dataset(tmp_path).stats()["photos"] == {"test": 1}


def test_avif_is_decoded_and_heic_is_reported_as_unreadable(cli, tmp_path):
    write_files(tmp_path, build_table_files() | {"7.heic": b"undecodable"})
    assert "Unreadable image files: 1" in " ".join(
        json.loads(cli("stats", tmp_path, "--json"))["notes"]
    )
    write_image(tmp_path / "7.avif")
    pixels = np.asarray(get_first_image(wb.load_dataset(tmp_path)).images[0].open())
    assert pixels.shape == (*UPRIGHT_SIZE, 3)
