"""The VG150 reader."""

import shutil

import h5py
import numpy as np
import pytest

import workbench as wb
from tests.support.dataset_files import (
    EXPECTED_RELATIONS,
    build_vg150_files,
    join_notes,
    list_relations,
    write_and_load,
    write_files,
)
from tests.support.paths import PARITY_DIRECTORY
from workbench.data.readers import vg150

VG_DIRECTORY = PARITY_DIRECTORY / "vg"


HDF5_VARIANTS = {
    "float32": lambda array: array.astype("f4"),
    "uint16": lambda array: array.astype("u2"),
    "big-endian": lambda array: array.astype(">i4"),
    "flat": np.ravel,
    "extra axis": lambda array: array[None],
    "transposed": lambda array: array if array.shape == (2, 2) else array.T,
}


@pytest.mark.parametrize("variant", HDF5_VARIANTS)
def test_hdf5_variants_load_identically(tmp_path, variant):
    files = build_vg150_files()
    arrays = files["VG-SGG.h5"]
    for name in ("split", *(name for name in arrays if name.startswith("img_to"))):
        arrays[name] = np.append(arrays[name], 2 if name == "split" else -1)
    files["image_data.json"].append({"image_id": "empty", "width": 9, "height": 9})
    files["VG-SGG.h5"] = {
        name.upper(): HDF5_VARIANTS[variant](array) for name, array in arrays.items()
    }
    dataset = write_and_load(tmp_path, files)
    assert (list_relations(dataset), [*dataset.stored["test"].ids]) == (
        EXPECTED_RELATIONS,
        ["7", "empty"],
    )


def test_missing_image_file_is_reported_and_keeps_the_alignment(tmp_path):
    shutil.copytree(VG_DIRECTORY, tmp_path / "vg")
    (tmp_path / "vg" / "VG_100K" / "1976.jpg").unlink()
    complete, incomplete = wb.load_dataset(VG_DIRECTORY), wb.load_dataset(tmp_path / "vg")
    assert incomplete.compute_fingerprint() == complete.compute_fingerprint()
    assert incomplete.split("test").has_image.tolist() == [True, False, True, True]
    assert "Images whose file was not found: 1976." in incomplete.stats()["notes"]


def test_full_dataset_validates_on_its_first_images_with_relations(monkeypatch):
    monkeypatch.setattr(vg150, "FULL_IMAGE_COUNT", 8)
    monkeypatch.setattr(vg150, "VALIDATION_IMAGE_COUNT", 2)
    dataset = wb.load_dataset(VG_DIRECTORY)
    assert (dataset.held_out_ids, [*dataset.split("train").ids]) == (("165", "514"), ["743", "747"])


def test_missing_array_is_rejected(tmp_path):
    shutil.copytree(VG_DIRECTORY, tmp_path / "vg")
    with h5py.File(tmp_path / "vg" / "VG-SGG-with-attri.h5", "a") as table:
        del table["predicates"]
    with pytest.raises(wb.WorkbenchError, match="predicates"):
        wb.load_dataset(tmp_path / "vg")


def test_split_rel_takes_precedence_over_split(tmp_path):
    files = build_vg150_files()
    files["VG-SGG.h5"]["split_rel"] = 2 - files["VG-SGG.h5"]["split"]
    dataset = wb.load_dataset(write_files(tmp_path, files))
    assert [*dataset.stored] == ["train"]
    assert "split_rel" in join_notes(dataset)


def test_each_hdf5_file_uses_its_own_dictionary(tmp_path):
    files = build_vg150_files()
    names = files["VG-SGG-dicts.json"] | {"label_to_idx": {"cat": 1, "mat": 2}}
    write_files(
        tmp_path, files | {"VG-SGG-cats.h5": files["VG-SGG.h5"], "VG-SGG-dicts-cats.json": names}
    )
    for name in "VG-SGG.h5", "VG-SGG-dicts.json":
        assert list_relations(wb.load_dataset(tmp_path / name)) == EXPECTED_RELATIONS
    for name in "VG-SGG-cats.h5", "VG-SGG-dicts-cats.json":
        assert wb.load_dataset(tmp_path / name).vocabulary.classes[1:] == ("cat", "mat")
    with pytest.raises(wb.WorkbenchError, match="different vocabularies"):
        wb.load_dataset((tmp_path / "VG-SGG.h5").rename(tmp_path / "VG-SGG-new.h5"))


def test_standard_vocabulary_equals_the_sgb_dictionary(real_data):
    path = real_data("vg150-vocabulary") / "VG-SGG-dicts-with-attri.json"
    assert vg150._read_vocabulary(path) == vg150.load_standard_vocabulary()
