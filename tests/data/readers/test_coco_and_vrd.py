"""The COCO-SG and VRD readers."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import workbench as wb
from tests.support.dataset_files import (
    EXPECTED_RELATIONS,
    build_coco_files,
    build_vrd_files,
    list_relations,
    write_and_load,
    write_files,
)
from workbench.data.readers.captions import load_captions

VRD_MAN = {"category": 0, "bbox": [10, 50, 20, 40]}
VRD_HORSE = {"category": 1, "bbox": [30, 90, 5, 70]}


def build_vrd_with_empty_image():
    relations = [
        {"subject": VRD_MAN, "object": VRD_HORSE, "predicate": number} for number in (1, 0)
    ]
    images = {"a.png": relations, "b.jpg": []}
    return {
        "objects.json": ["man", "horse"],
        "predicates.json": ["on", "ride"],
        "annotations_test.json": images,
    }


def build_coco_with_ids(first_id=0, id_type=int):
    return {
        "images": [{"id": id_type(7), "file_name": "a.jpg", "width": 100, "height": 80}],
        "categories": [{"id": first_id, "name": "man"}, {"id": first_id + 1, "name": "horse"}],
        "rel_categories": [{"id": first_id, "name": "on"}, {"id": first_id + 1, "name": "ride"}],
        "annotations": [
            {"id": id_type(5), "image_id": 7, "category_id": first_id, "bbox": [20, 10, 20, 40]},
            {"id": id_type(3), "image_id": 7, "category_id": first_id + 1, "bbox": [5, 30, 65, 60]},
        ],
        "rel_annotations": [
            {"image_id": 7, "subject_id": 5, "object_id": 3, "predicate_id": first_id + number}
            for number in (1, 0)
        ],
    }


def build_coco_content(**changes):
    [content] = build_coco_files().values()
    return content | changes


def assert_is_example_graph(dataset):
    graphs = dataset.split("test")
    assert dataset.vocabulary == wb.Vocabulary.from_names(["man", "horse"], ["on", "ride"])
    assert graphs.boxes.tolist() == [[20, 10, 40, 50], [5, 30, 70, 90]]
    assert graphs.labels.tolist() == [1, 2]
    assert graphs.relations.tolist() == [[0, 1, 2], [0, 1, 1]]


@pytest.mark.parametrize(
    ("case", "encoding"), [(str, "utf-8"), (str.upper, "utf-8-sig"), (str, "utf-16")]
)
def test_vrd_loads_in_any_letter_case_and_encoding(tmp_path, case, encoding):
    write_files(
        tmp_path,
        {case(name): content for name, content in build_vrd_with_empty_image().items()},
        encoding,
    )
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (100, 100)).save(tmp_path / "photos" / "A.JPG")
    dataset = wb.load_dataset(tmp_path)
    assert_is_example_graph(dataset)
    assert dataset.stored["test"].has_image.tolist() == [True, False]


def test_vrd_validation_file_may_use_any_split_alias(tmp_path):
    files = build_vrd_files() | {
        "annotations_validation.json": build_vrd_files()["annotations_test.json"]
    }
    assert [*wb.load_dataset(write_files(tmp_path, files)).stored] == ["val", "test"]


@pytest.mark.parametrize(
    ("first_id", "id_type", "background"), [(0, int, False), (1, str, False), (1, int, True)]
)
def test_coco_sg_loads_with_any_id_scheme(tmp_path, first_id, id_type, background):
    content = build_coco_with_ids(first_id, id_type)
    if background:
        content["categories"].append({"id": 0, "name": "__background__"})
    write_files(tmp_path, {"test/_annotations.coco.json": content})
    for path in tmp_path, tmp_path / "test", tmp_path / "test" / "_annotations.coco.json":
        assert_is_example_graph(wb.load_dataset(path))


def test_coco_sg_splits_may_use_different_category_ids(tmp_path):
    files = {
        "valid/_annotations.coco.json": build_coco_with_ids(0),
        "test/_annotations.coco.json": build_coco_with_ids(9),
    }
    assert_is_example_graph(wb.load_dataset(write_files(tmp_path, files)))


def test_error_names_the_file_and_record(tmp_path):
    files = build_vrd_with_empty_image()
    files["annotations_test.json"]["b.jpg"] = [{"subject": VRD_MAN, "predicate": 0}]
    with pytest.raises(wb.WorkbenchError, match=r"annotations_test.json, at b.jpg > 0 > object"):
        wb.load_dataset(write_files(tmp_path / "vrd", files))
    content = build_coco_with_ids()
    content["rel_annotations"][0]["object_id"] = 99
    with pytest.raises(wb.WorkbenchError, match="box 99 of image 7"):
        wb.load_dataset(write_files(tmp_path / "coco", {"test/_annotations.coco.json": content}))


def test_single_coco_sg_file_error_suggests_test_share(tmp_path):
    dataset = write_and_load(
        tmp_path / "mine", {"_annotations.coco.json": next(iter(build_coco_files().values()))}
    )
    with pytest.raises(wb.WorkbenchError, match="--test-share"):
        dataset.split("test")


def test_coco_sg_splits_may_share_a_directory(tmp_path):
    (content,) = build_coco_files().values()
    files = {f"{split}_annotations.coco.json": content for split in ("train", "test")}
    assert [*write_and_load(tmp_path / "mine", files).stored] == ["train", "test"]
    with pytest.raises(wb.WorkbenchError, match="could be the train split"):
        write_and_load(tmp_path / "mine", {"more_annotations.coco.json": content})


@pytest.mark.parametrize("names", [["on", "ride"], ["__background__", "on", "ride"]])
def test_coco_sg_accepts_a_list_of_predicate_names(tmp_path, names):
    content = build_coco_content(rel_categories=names)
    write_files(tmp_path, {f"{split}_relations.json": content for split in ("train", "test")})
    dataset = wb.load_dataset(tmp_path)
    assert ([*dataset.stored], list_relations(dataset)) == (
        ["train", "test"],
        EXPECTED_RELATIONS * 2,
    )


def test_coco_sg_split_directories_are_read_beside_a_top_level_file(tmp_path):
    write_files(
        tmp_path, build_coco_files() | {"train_annotations.coco.json": build_coco_content()}
    )
    assert [*wb.load_dataset(tmp_path).stored] == ["train", "test"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"categories": [{"id": 1, "name": "man"}, {"id": 1.0, "name": "hat"}]}, "is both 'man'"),
        ({"images": [{"id": 7}, {"id": "7.0"}]}, "repeats image 7"),
        ({"rel_categories": ["on"]}, "refers to 'predicate 2'"),
        (
            {
                "annotations": [
                    {"id": box_id, "image_id": 7, "category_id": 1, "bbox": [0.1, 0.1, 0.5, 0.5]}
                    for box_id in (5, 6)
                ]
            },
            "fractions",
        ),
    ],
)
def test_inconsistent_coco_sg_is_rejected(tmp_path, changes, message):
    write_files(tmp_path, {"_annotations.coco.json": build_coco_content(**changes)})
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.load_dataset(tmp_path)


@pytest.mark.parametrize("stored_id", [7, 7.0])
@pytest.mark.parametrize("given_id", [7, 7.0, "7.0", "7.00", " 7"])
def test_numeric_ids_match_in_every_representation(tmp_path, stored_id, given_id):
    prediction = {
        "id": given_id,
        "boxes": [EXPECTED_RELATIONS[0][1], EXPECTED_RELATIONS[0][4]],
        "labels": [1, 2],
    }
    prediction |= {"pairs": [[0, 1]], "predicate_scores": [[0, 0, 1]]}
    files = {
        "test/_annotations.coco.json": build_coco_content(images=[{"id": stored_id}]),
        "captions.json": [{"image_id": given_id, "caption": "A rider."}],
        "predictions.json": {"images": [prediction]},
    }
    dataset, path = wb.load_dataset(write_files(tmp_path, files)), tmp_path / "predictions.json"
    assert load_captions(dataset)["test"] == {"7": ["A rider."]}
    assert wb.evaluate_predictions(path, dataset)["R@20"] == 50
    assert wb.Analysis(path, data=dataset, image=given_id).image == "7"


def test_float_ids_keep_the_fingerprint_of_stored_runs(tmp_path):
    files = {"test/_annotations.coco.json": build_coco_content(images=[{"id": 7.0}])}
    dataset = wb.load_dataset(write_files(tmp_path, files))
    unnormalized = replace(dataset.stored["test"], ids=np.array(["7.0"], object))
    expected = wb.Dataset("a", dataset.vocabulary, {"test": unnormalized}).compute_fingerprint()
    assert dataset.compute_fingerprint() == expected
