"""YOLO label files as user-supplied boxes."""

import json

import numpy as np
import pytest

import workbench as wb
from tests.support.builders import VOCABULARY
from tests.support.dataset_files import read_case_expectations, write_files, write_image
from tests.support.paths import CASES_DIRECTORY
from workbench.runs.user_boxes import attach_user_boxes


def test_predict_reads_yolo_labels(cli, tmp_path):
    case, output_path = CASES_DIRECTORY / "yolo-boxes", tmp_path / "graphs.json"
    options = {"boxes": case / "labels", "categories": case / "data.yaml"}
    cli("predict", case / "photos", out=output_path, **options)
    content = json.loads(output_path.read_text())
    records = {record["id"]: record for record in content["images"]}
    assert records.keys() == read_case_expectations("yolo-boxes")["objects"].keys()
    for image_id, objects in read_case_expectations("yolo-boxes")["objects"].items():
        names = [content["classes"][label - 1] for label in records[image_id]["labels"]]
        assert names == [row[0] for row in objects]
        np.testing.assert_allclose(
            records[image_id]["boxes"], [row[1:] for row in objects], atol=0.01
        )


@pytest.mark.parametrize(
    ("line", "categories", "score"),
    [
        ("1 0.5 0.25 0.5 0.5", {"data.yaml": "names: [hat, horse]\nnc: 2"}, 1),
        ("1.0\t0.5 0.25 0.5 0.5 0.5\r\n\r\n", {"data.yaml": "names: {1: horse}"}, 0.5),
        ("1 0.25 0 0.75 0 0.5 0.5 0.5", {"obj.names": "hat\nhorse\n"}, 0.5),
        ("1 0.5 0.25 0.5 0.5 0 0 2", {"data.yaml": "names: [a, horse]\nkpt_shape: [1, 3]"}, 1),
    ],
    ids=["box", "confidence", "polygon", "keypoints"],
)
@pytest.mark.parametrize("labels_name", ["labels", "labels/7.txt"])
def test_yolo_lines_refer_to_the_upright_image(tmp_path, labels_name, line, categories, score):
    write_files(tmp_path, categories | {"labels/7.txt": line})
    images = wb.load_photos(write_image(tmp_path / "7.jpg", (200, 100), orientation=6))
    image = attach_user_boxes(
        images, tmp_path / labels_name, VOCABULARY, tmp_path / next(iter(categories))
    )
    assert image.boxes.tolist() == [[25, 0, 75, 100]]
    assert (image.labels.tolist(), image.scores.tolist()) == ([2], [score])


def test_yolo_labels_match_by_directory_and_use_their_class_list(tmp_path):
    labels = {"a/7.txt": "0 .5 .5 .2 .2", "b/7.txt": "1 .5 .5 .2 .2", "classes.txt": "horse\nman"}
    directory = write_files(tmp_path / "labels", labels)
    paths = [write_image(tmp_path / "images" / name) for name in ("b/7.jpg", "a/7.jpg", "8.jpg")]
    assert attach_user_boxes(wb.load_photos(*paths), directory, VOCABULARY).labels.tolist() == [
        1,
        2,
    ]
    assert attach_user_boxes(
        wb.load_photos(paths[2]), directory, VOCABULARY
    ).box_counts.tolist() == [0]


@pytest.mark.parametrize(
    ("line", "config", "message"),
    [
        ("0 50 50 20 20", "names: [man]", r"7\.txt, line 1: coordinates must be fractions"),
        ("0 .5 .5 .2", "names: [man]", "line 1: expected a class index and at least 4 numbers"),
        ("1 .5 .5 .2 .2", "names: [man]", "no name for the class 1"),
        ("", "names: [man]\nnc: 2", "nc=2 and 1 names"),
        ("", "names: [man", "not valid YAML"),
    ],
)
def test_invalid_yolo_files_are_rejected(tmp_path, line, config, message):
    write_files(tmp_path, {"labels/7.txt": line, "data.yaml": config})
    images = wb.load_photos(write_image(tmp_path / "7.jpg"))
    with pytest.raises(wb.WorkbenchError, match=message):
        attach_user_boxes(images, tmp_path / "labels", VOCABULARY, tmp_path / "data.yaml")
