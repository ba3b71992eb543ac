"""Images without detections, and invalid input that must not be read as such."""

import json

import pytest

import workbench as wb
from tests.support.builders import VOCABULARY
from tests.support.dataset_files import HORSE_BOX, MAN_BOX, write_files, write_image
from tests.support.paths import CASES_DIRECTORY
from workbench.decision.formats.json_format import read_predictions
from workbench.runs.user_boxes import attach_user_boxes

TABLE = "image,x1,y1,x2,y2,label\nyard.jpg,20,10,40,50,man\nyard.jpg,5,30,70,90,horse\n"
BOX_RECORD = {"id": "yard", "boxes": [MAN_BOX, HORSE_BOX], "labels": [1, 2]}
RECORD = BOX_RECORD | {"pairs": [[0, 1]], "predicate_scores": [[0.1, 0.2, 0.7, 0]]}
COCO_WITHOUT_BOXES = {
    "images": [{"id": 1, "file_name": "wall.jpg"}],
    "annotations": [],
    "categories": [],
}


@pytest.fixture
def image_directory(tmp_path):
    for name in "wall", "yard":
        write_image(tmp_path / "images" / f"{name}.jpg")
    return tmp_path / "images"


@pytest.fixture
def dataset():
    images = [
        wb.SceneGraphs.single(image_id, [MAN_BOX, HORSE_BOX], [1, 2], [(0, 1, 2)])
        for image_id in ("wall", "yard")
    ]
    return wb.Dataset("two", VOCABULARY, {"test": wb.SceneGraphs.concat(images)})


def write_file(directory, name, content):
    return write_files(directory, {name: content}) / name


@pytest.mark.parametrize(
    ("name", "content", "box_counts"),
    [
        ("a.csv", TABLE + "wall.jpg,,,,,\n", [0, 2]),
        ("a.csv", TABLE + "wall.jpg\n", [0, 2]),
        ("a.csv", TABLE.splitlines()[0], [0, 0]),
        ("a.json", [BOX_RECORD, {"id": "wall", "boxes": None}], [0, 2]),
        ("a.json", COCO_WITHOUT_BOXES, [0, 0]),
        ("a.json", [], [0, 0]),
    ],
)
def test_a_box_file_may_list_an_image_without_boxes(image_directory, name, content, box_counts):
    path = write_file(image_directory.parent, name, content)
    images = attach_user_boxes(wb.load_photos(image_directory), path, VOCABULARY)
    assert images.box_counts.tolist() == box_counts


def test_predict_writes_an_empty_graph(cli, image_directory, tmp_path):
    boxes, output_path = (
        write_file(tmp_path, "a.json", COCO_WITHOUT_BOXES),
        tmp_path / "graphs.json",
    )
    cli("predict", image_directory / "wall.jpg", boxes=boxes, out=output_path)
    [record] = json.loads(output_path.read_text())["images"]
    assert (record["id"], record["boxes"], record["pairs"]) == ("wall", [], [])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", TABLE + "wall.jpg,,,,,man\n", "line 4: a corner is missing"),
        ("a.csv", TABLE + "yard,1,2,3,4,man\n", "both yard and yard.jpg"),
        ("a.json", [{"id": "yard", "bboxes": [MAN_BOX]}], "Unknown keys: bboxes"),
    ],
)
def test_boxes_are_not_lost_silently(image_directory, name, content, message):
    path = write_file(image_directory.parent, name, content)
    with pytest.raises(wb.WorkbenchError, match=message):
        attach_user_boxes(wb.load_photos(image_directory), path, VOCABULARY)


def test_rows_with_two_forms_of_an_id_are_one_image(tmp_path):
    path = write_file(tmp_path, "a.csv", "image,x1,y1,x2,y2\n17,1,2,3,4\n17.0,5,6,7,8\n")
    images = attach_user_boxes(wb.load_photos(write_image(tmp_path / "17.jpg")), path, VOCABULARY)
    assert images.box_counts.tolist() == [2]


@pytest.mark.parametrize(
    "empty_record",
    [{}, dict.fromkeys(RECORD), {"boxes": []}, {"boxes": [MAN_BOX], "labels": [1], "pairs": None}],
)
def test_a_record_without_detections_scores_zero(tmp_path, dataset, empty_record):
    records = [RECORD, empty_record | {"id": "wall"}]
    path = write_file(tmp_path, "a.json", {"task": "sgdet", "images": records})
    scores = wb.evaluate_predictions(path, dataset)
    assert (scores["R@20"], scores.about["missing_images"]) == (50, [])


@pytest.mark.parametrize("task", ["predcls", "sgcls", None])
def test_a_record_without_boxes_scores_zero_in_every_task(tmp_path, dataset, task):
    path = write_file(tmp_path, "a.json", {"images": [RECORD, {"id": "wall"}]})
    scores = wb.evaluate_predictions(path, dataset, task=task)
    assert (scores["R@20"], scores.about["task"]) == (50, task or "predcls")


def test_save_predictions_accepts_an_image_without_detections(tmp_path, dataset):
    records = [RECORD, {"id": "wall", "boxes": None}]
    path = wb.save_predictions(records, tmp_path / "a.json", dataset, "sgdet")
    assert wb.evaluate_predictions(path, dataset)["R@20"] == 50


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"id": "yard", "bbox": [MAN_BOX]}], "Unknown keys: bbox"),
        ([BOX_RECORD], "image yard: it lacks pairs, predicate_scores"),
        ([RECORD | {"boxes": None}], "Every box needs one label"),
        ([RECORD | {"boxes": [[0.1, 0.1, 0.5, 0.9]] * 2}], "fractions"),
        ([RECORD | {"id": 17}, RECORD | {"id": 17.0}], "occurs twice"),
    ],
)
def test_invalid_predictions_do_not_score_zero_silently(tmp_path, records, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        read_predictions(write_file(tmp_path, "a.json", {"images": records}), VOCABULARY)


def test_a_leading_background_name_does_not_shift_the_labels(tmp_path, dataset):
    names = {
        "classes": ["__background__", *VOCABULARY.classes[1:]],
        "predicates": ["__background__", *VOCABULARY.predicates[1:]],
    }
    path = write_file(tmp_path, "a.json", names | {"task": "sgdet", "images": [RECORD]})
    assert wb.evaluate_predictions(path, dataset)["R@20"] == 50


def test_images_without_detections_count_in_the_scores(cli):
    case = CASES_DIRECTORY / "no-detections"
    expected = json.loads((case / "expected.json").read_text())["metrics"]
    output = cli("evaluate", "--json", data=case / "data", predictions=case / "predictions.json")
    assert {name: json.loads(output)[name] for name in expected} == pytest.approx(
        expected, abs=0.01
    )
