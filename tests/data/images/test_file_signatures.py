"""Image signatures follow the decoded pixels, and not the path or the modification time."""

import os
import shutil
from pathlib import Path

import pytest

import workbench as wb
from tests.support.dataset_files import build_table_files, write_files, write_image
from workbench.common.fingerprints import compute_fingerprint


@pytest.fixture
def data_directory(tmp_path):
    write_image(tmp_path / "data" / "7.bmp")
    return write_files(tmp_path / "data", build_table_files())


def compute_dataset_fingerprint(directory):
    return wb.load_dataset(directory).compute_fingerprint(include_images=True)


def test_copied_and_touched_data_keeps_its_fingerprint(data_directory, tmp_path):
    copy = shutil.copytree(data_directory, tmp_path / "copy")
    os.utime(copy / "7.bmp", ns=(1, 1))
    assert compute_dataset_fingerprint(copy) == compute_dataset_fingerprint(data_directory)


def test_an_edit_with_the_same_size_and_mtime_changes_the_fingerprint(data_directory):
    path = data_directory / "7.bmp"
    original, status = compute_dataset_fingerprint(data_directory), path.stat()
    write_image(path, box=[0, 0, 9, 9])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    assert compute_dataset_fingerprint(data_directory) != original
    assert not wb.load_dataset(data_directory).matches_image_fingerprint(original)


def test_the_applied_rotation_changes_the_signature(tmp_path):
    path = str(write_image(tmp_path / "7.jpg", orientation=6))
    assert (
        wb.PhotoFile(path, upright=True).compute_signature()
        != wb.PhotoFile(path, upright=False).compute_signature()
    )


def test_a_missing_file_fails_when_opened_and_still_has_a_signature(tmp_path):
    image = wb.PhotoFile(str(tmp_path / "7.jpg"))
    missing_signature = image.compute_signature()
    with pytest.raises(wb.WorkbenchError, match=r"7\.jpg"):
        image.open()
    write_image(Path(image.path))
    assert image.compute_signature() != missing_signature


def test_the_fingerprint_stored_by_version_0_2_still_matches(data_directory):
    dataset, path = wb.load_dataset(data_directory), data_directory / "7.bmp"
    graphs, status = dataset.stored["train"], path.stat()
    signature = (
        f"{path} {compute_fingerprint([('7.bmp', status.st_size, status.st_mtime_ns)])} False None"
    )
    arrays = graphs.box_counts, graphs.boxes, graphs.labels, graphs.scores, graphs.relations
    split_fingerprint = compute_fingerprint(["7"], graphs.sizes, *arrays, [signature])
    stored = compute_fingerprint(dataset.vocabulary, [("train", split_fingerprint)])
    assert dataset.matches_image_fingerprint(stored)
    assert dataset.matches_image_fingerprint(dataset.compute_fingerprint(include_images=True))
