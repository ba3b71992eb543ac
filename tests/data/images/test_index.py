"""Resolving an annotation's image name to a file."""

import pytest

import workbench as wb
from tests.support.dataset_files import write_files, write_image
from workbench.data.images.index import ImageIndex


def test_dotted_stem_is_not_split_as_an_extension(tmp_path):
    for name in "a.jpg", "a.left.jpg":
        write_image(tmp_path / name)
    paths = [ImageIndex(tmp_path).find_image(name, "").path for name in ("a.left", "a.png")]
    assert paths == [str(tmp_path / "a.left.jpg"), str(tmp_path / "a.jpg")]


def test_files_with_one_stem_are_distinguished_by_directory(tmp_path):
    write_files(
        tmp_path,
        {f"video{index}/{name}": b"" for index in range(500) for name in ("1.jpg", "a.2.png")},
    )
    image_index = ImageIndex(tmp_path)
    for index in range(500):
        assert image_index.find_image(f"C:\\data\\Video{index}\\1.png", "").path == str(
            tmp_path / f"video{index}/1.jpg"
        )
    assert image_index.find_image("video3/a.2", "").path == str(tmp_path / "video3/a.2.png")
    with pytest.raises(wb.WorkbenchError, match=r"Several image files could be 1\.jpg"):
        image_index.find_image("1.jpg", "")
