"""PSG, RelTR, GQA-200, Open Images, HOI pairs, a file per image, and COCO-SG with name lists."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests.support.dataset_files import (
    EXPECTED_RELATIONS,
    build_gqa200_files,
    build_gqa_files,
    build_open_images_files,
    build_table_files,
    list_relations,
    read_case_expectations,
    write_and_load,
    write_files,
    write_image,
)
from tests.support.paths import CASES_DIRECTORY

HICO_CONTENT = {
    "annotation": [
        {
            "boxes_h": [[21, 11, 40, 50]] * 2,
            "boxes_o": [[6, 31, 70, 90]] * 2,
            "verb": [1, 0],
            "object": [0, 0],
        }
    ],
    "filenames": ["HICO_test2015_00000001.jpg"],
    "size": [[512, 256]],
    "verbs": ["on", "ride"],
    "objects": ["horse", "person"],
}


def assert_relations_equal(dataset, splits, expected):
    rows = []
    for split in splits & dataset.stored.keys():
        subset = wb.Dataset("a", dataset.vocabulary, {split: dataset.stored[split]})
        rows += [
            [subject, predicate, object_name, *subject_box, *object_box]
            for subject, subject_box, predicate, object_name, object_box in list_relations(subset)
        ]
    rows, expected = sorted(rows), sorted(expected)
    assert [row[:3] for row in rows] == [row[:3] for row in expected]
    np.testing.assert_allclose([row[3:] for row in rows], [row[3:] for row in expected], atol=1e-3)


def copy_case(tmp_path, name):
    return Path(shutil.copytree(CASES_DIRECTORY / name, tmp_path / "data"))


def set_json_value(path, keys, value):
    content = record = json.loads(path.read_text())
    for key in keys[:-1]:
        record = record[key]
    record[keys[-1]] = value
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("case", "data", "images"),
    [
        ("coco-sg-names", "data", None),
        ("psg-layout", "data/psg", "data/coco"),
        ("psg-layout", "data/psg/psg.json", "data/coco"),
        ("psg-layout", "data", None),
        ("reltr-layout", "vg", None),
        ("reltr-layout", "oi", None),
        ("reltr-layout", "oi/train.json", None),
        ("hoi-pairs", "data", None),
        ("hoi-pairs", "data/instances_vcoco_trainval.json", None),
    ],
)
def test_conversion_keeps_relations_splits_and_images(cli, tmp_path, case, data, images):
    options = {"images": CASES_DIRECTORY / case / images} if images else {}
    cli("convert", CASES_DIRECTORY / case / data, out=tmp_path / "converted", **options)
    dataset, expected = wb.load_dataset(tmp_path / "converted"), read_case_expectations(case)
    expected = expected.get(data.split("/")[0], expected)
    for key, count in expected["total"].items():
        assert sum(split[key] for split in dataset.counts().values()) == count
    assert_relations_equal(dataset, {"test"}, expected["test_relations"])
    assert_relations_equal(dataset, {"train", "val"}, expected["other_relations"])
    assert all(graphs.has_image.all() for graphs in dataset.stored.values())


def test_converted_files_per_image_have_their_boxes_on_upright_images(cli, tmp_path):
    cli(
        "convert",
        CASES_DIRECTORY / "file-per-photo/data",
        orientation="upright",
        out=tmp_path / "a",
    )
    dataset, expected = wb.load_dataset(tmp_path / "a"), read_case_expectations("file-per-photo")
    for key, count in expected["total"].items():
        assert sum(split[key] for split in dataset.counts().values()) == count
    assert_relations_equal(dataset, {"train", "test"}, expected["relations"])
    for graphs in dataset.stored.values():
        assert [list(image.open().size) for image in graphs.images] == graphs.sizes.tolist()


@pytest.mark.parametrize("deleted_pattern", ["none", "*/group_1/0*.json", "**/*.h5"])
def test_each_image_file_is_read_once(tmp_path, deleted_pattern):
    directory, expected = (
        copy_case(tmp_path, "file-per-photo/data"),
        read_case_expectations("file-per-photo"),
    )
    for path in [*directory.glob(deleted_pattern)]:
        path.unlink()
    with pytest.raises(wb.WorkbenchError, match=r"8 of the images.*--orientation"):
        wb.load_dataset(directory)
    dataset = wb.load_dataset(directory, orientation="upright")
    assert dataset.stats()["splits"] == {"train": expected["total"]}
    assert_relations_equal(dataset, {"train", "test"}, expected["relations"])
    assert all(image.upright for graphs in dataset.stored.values() for image in graphs.images)


@pytest.mark.parametrize(("name", "count"), [(".", 2), ("labels.json", 2), ("000001.json", 1)])
def test_one_subdirectory_or_one_file_may_be_selected(name, count):
    dataset = wb.load_dataset(CASES_DIRECTORY / "file-per-photo/data/annotated_data/group_0" / name)
    assert sum(map(len, dataset.stored.values())) == count


def test_directory_without_a_name_file_requires_consistent_name_files(tmp_path):
    directory = copy_case(tmp_path, "file-per-photo/data/annotated_data")
    set_json_value(directory / "group_0/labels.json", ["person"], 7)
    set_json_value(directory / "group_0/labels.json", ["robot"], 1)
    with pytest.raises(wb.WorkbenchError, match=r"000100\.json: The index 1 is person, robot"):
        wb.load_dataset(directory)


def test_hico_coordinates_are_one_based(tmp_path):
    dataset = wb.load_dataset(write_files(tmp_path, {"instances_test2015.json": HICO_CONTENT}))
    assert list_relations(dataset) == [("person", *row[1:]) for row in EXPECTED_RELATIONS]
    assert dataset.split("test").ids.tolist() == ["HICO_test2015_00000001"]


def test_trainval_without_a_train_file_excludes_validation_images(tmp_path):
    directory = copy_case(tmp_path, "hoi-pairs/data")
    expected = wb.load_dataset(directory).compute_fingerprint()
    (directory / "instances_vcoco_train.json").unlink()
    assert wb.load_dataset(directory).compute_fingerprint() == expected


def test_hoi_splits_may_spell_a_name_differently(tmp_path):
    directory = copy_case(tmp_path, "hoi-pairs/data")
    expected = wb.load_dataset(directory).compute_fingerprint()
    set_json_value(directory / "instances_vcoco_test.json", ["objects", 1], " Person\xa0")
    assert wb.load_dataset(directory).compute_fingerprint() == expected


def test_psg_mask_does_not_replace_a_missing_image(tmp_path):
    directory = copy_case(tmp_path, "psg-layout/data")
    for number in "112046", "389119":
        write_image(directory / f"coco/panoptic_train2017/000000{number}.png")
    (directory / "coco/train2017/000000112046.jpg").unlink()
    images = wb.load_dataset(directory).stored["train"].images
    assert (images[0], Path(images[1].path).name) == (None, "000000389119.jpg")


def test_only_a_relation_table_takes_precedence_over_psg(tmp_path):
    directory = copy_case(tmp_path, "psg-layout/data/psg")
    assert wb.load_dataset(write_files(directory, {"counts.csv": "a,b\n1,2"})).format == "PSG"
    assert wb.load_dataset(write_files(directory, build_table_files())).format == "table"


@pytest.mark.parametrize(
    "name",
    [
        "psg-layout/data/psg/psg.json",
        "hoi-pairs/data/instances_vcoco_val.json",
        "coco-sg-names/data/val_relations.json",
    ],
)
def test_empty_split_file_is_rejected(tmp_path, name):
    path = copy_case(tmp_path, Path(name).parent) / Path(name).name
    path.write_text("")
    with pytest.raises(wb.WorkbenchError, match=f"{path.name} is not valid JSON"):
        wb.load_dataset(path.parent)


def test_missing_split_file_is_a_warning(tmp_path):
    directory = copy_case(tmp_path, "reltr-layout/vg")
    (directory / "val.json").unlink()
    assert wb.load_dataset(directory).warnings == (
        "The val split is not read: val.json is absent.",
    )


@pytest.mark.parametrize(
    ("name", "keys", "value", "message"),
    [
        ("psg-layout/data/psg/psg.json", ["data", 0, "relations", 0, 1], 9, "2403 .* object box"),
        ("psg-layout/data/psg/psg.json", ["data", 0, "relations", 0, 2], 5, "2403 .* predicate"),
        ("psg-layout/data/psg/psg.json", ["data", 0, "annotations", 0, "bbox_mode"], 1, "_mode"),
        ("psg-layout/data/psg/psg.json", ["data", 1, "image_id"], "2403", "repeats the ids 2403"),
        ("reltr-layout/vg/rel.json", ["test", "8334", 0, 2], 0, "8334 refers to a predicate"),
        ("reltr-layout/vg/rel.json", ["test", "1"], [[0, 1, 1]], "not listed: 1"),
        ("reltr-layout/vg/val.json", ["annotations", 1, "category_id"], 9, "1 .*'category 9'"),
        ("hoi-pairs/data/instances_vcoco_val.json", ["annotations", 0, "actions"], [], "actions 0"),
        ("hoi-pairs/data/instances_vcoco_val.json", ["classes", 0], "other", "differ.*other"),
        ("hoi-pairs/data/instances_vcoco_val.json", ["objects", 1], "man", "lacks the class"),
        ("file-per-photo/data/annotated_data/group_0/000001.json", ["labels", 0], 9, "index 9"),
        ("file-per-photo/data/annotated_data/group_0/000001.json", ["labels"], [], "for 0 labels"),
    ],
)
def test_error_names_the_file_record_and_cause(tmp_path, name, keys, value, message):
    path = copy_case(tmp_path, Path(name).parent) / Path(name).name
    set_json_value(path, keys, value)
    with pytest.raises(wb.WorkbenchError, match=f"{path.name}.*{message}"):
        wb.load_dataset(path.parent)


@pytest.mark.parametrize(
    ("build_files", "name", "keys", "value", "message"),
    [
        (build_gqa200_files, "Test", ["gt_classes_all", 0, 0], 0, "7 .* class with the index 0"),
        (build_gqa200_files, "Test", ["gt_classes_all", 0], [1], "7 .*boxes 2, labels 1"),
        (build_gqa200_files, "Test", ["img_info_all"], [], "img_info_all 0"),
        (build_gqa200_files, "Test", ["gt_boxes_all", 0, 1, 2], "x", "all > 0 > 1 > 2: .* number"),
        (build_gqa200_files, "Test", ["relationships_all", 0, 0, 2], 3, "7 .* predicate .* 3"),
        (build_gqa200_files, "Info", ["ind_to_classes", 0], "hat", "start with __background__"),
        (build_open_images_files, "anno.", [0, "det_labels", 1], 2, "7 .* class with the index 2"),
        (build_open_images_files, "anno.", [0, "rel", 0, 1], 2, "7 .* object box"),
        (build_open_images_files, "anno.", [0, "bbox", 0, 2], 0, "7 .* width or height is negat"),
        (build_open_images_files, "anno.", [0, "img_size"], [5], "0 > img_size > 1"),
        (build_open_images_files, "dict", ["rel"], [], "no predicate names"),
    ],
)
def test_error_in_a_benchmark_file_has_its_location(
    tmp_path, build_files, name, keys, value, message
):
    (path,) = write_files(tmp_path, build_files()).rglob(f"*{name}*")
    set_json_value(path, keys, value)
    with pytest.raises(wb.WorkbenchError, match=f"{path.name}.*{message}"):
        wb.load_dataset(tmp_path)


def test_gqa200_takes_precedence_over_gqa_and_clips_its_boxes(tmp_path):
    files = build_gqa200_files()
    files["GQA_200_Test.json"]["gt_boxes_all"][0][1] = [-3, 30, 600, 256]
    dataset = write_and_load(tmp_path, files | build_gqa_files())
    assert dataset.stored["test"].boxes[1].tolist() == [0, 30, 511, 255]
    assert wb.load_dataset(tmp_path / "val_sceneGraphs.json").format == "GQA"


@pytest.mark.parametrize(("class_count", "image_count"), [(200, 5580), (199, 5581)])
def test_only_the_standard_gqa200_skips_a_test_image(tmp_path, class_count, image_count):
    content = {key: x * 5581 for key, x in build_gqa200_files()["GQA_200_Test.json"].items()}
    content["filenames_all"] = [f"{index}.jpg" for index in range(5581)]
    names = {
        "ind_to_classes": ["__background__", *range(class_count)],
        "ind_to_predicates": ["__background__", *range(100)],
    }
    files = {"GQA_200_Test.json": content, "GQA_200_ID_Info.json": names}
    graphs = write_and_load(tmp_path, files).stored["test"]
    assert (len(graphs), "5579" in graphs.ids) == (image_count, class_count != 200)


@pytest.mark.parametrize("name", [".", "annotations", "annotations/vrd-test-anno.json"])
def test_open_images_indices_count_a_listed_background(tmp_path, name):
    files = build_open_images_files()
    files["annotations/categories_dict.json"]["obj"] = ["__background__", "man", "horse", "a", "a"]
    files["annotations/vrd-test-anno.json"][0]["det_labels"] = [1, 2]
    dataset = wb.load_dataset(write_files(tmp_path, files) / name)
    assert (dataset.name, list_relations(dataset)) == (tmp_path.name, EXPECTED_RELATIONS)
    assert dataset.vocabulary.classes[3:] == ("a (3)", "a (4)")
