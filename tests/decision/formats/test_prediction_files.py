"""Predictions files: the formats of other tools, and invalid input."""

import json
import random
from contextlib import suppress

import numpy as np
import pytest

import workbench as wb
from tests.support.box_records import (
    BOXES,
    BOXES_CSV,
    COCO,
    DETECTIONS,
    IMAGE_RECORD,
    NATIVE_BOXES,
    write_content,
)
from tests.support.builders import VOCABULARY
from tests.support.stub_detector import write_stub_image
from workbench.decision.formats.json_format import read_predictions, write_predictions
from workbench.runs.user_boxes import attach_user_boxes

SGB_INFO = {
    "idx_to_files": ["C:\\elsewhere\\17.png"],
    "ind_to_classes": ["__background__", *VOCABULARY.classes[1:]],
    "ind_to_predicates": ["__background__", *VOCABULARY.predicates[1:]],
}
# SGB resizes a 200 x 100 image to 1000 x 500. The best predicate score is on a low-scoring box.
SGB_PREDICTIONS = {
    "0": {
        "bbox": [*(5 * np.array(BOXES)).tolist(), [0, 0, 99, 99]],
        "bbox_labels": [1, 2, 3],
        "bbox_scores": [0.9, 0.8, 0.1],
        "rel_pairs": [[0, 2], [0, 1]],
        "rel_labels": [3, 2],
        "rel_all_scores": [[0.05, 0, 0.05, 0.9], [0.3, 0.1, 0.6, 0]],
    }
}


UNEXPECTED_VALUES = [
    None,
    True,
    -1,
    0,
    1e39,
    10**30,
    0.5,
    float("nan"),
    "",
    "x",
    "\0",
    "²",
    [],
    [[]],
    {},
    [1],
    [{}],
]


@pytest.fixture
def unannotated_images(tmp_path):
    return wb.load_photos(write_stub_image(tmp_path / "images" / "17.png"))


@pytest.fixture
def dataset(unannotated_images):
    targets = wb.SceneGraphs.single(
        "17", BOXES, [1, 2], [(0, 1, 2)], photo=unannotated_images.images[0]
    )
    return wb.Dataset("one", VOCABULARY, {"test": targets})


@pytest.mark.parametrize("is_native_format", [False, True])
def test_file_name_ids_are_matched_by_image_file(tmp_path, is_native_format):
    images = [
        wb.SceneGraphs.single(
            name,
            BOXES,
            [1, 2],
            [(0, 1, 2)],
            photo=wb.PhotoFile(str(write_stub_image(tmp_path / file))),
        )
        for name, file in (("17", "40.png"), ("18", "17.png"))
    ]
    write_content(tmp_path / "custom_data_info.json", SGB_INFO)
    content = (
        {"images": [IMAGE_RECORD | {"file": "17.png"}]} if is_native_format else SGB_PREDICTIONS
    )
    file = read_predictions(write_content(tmp_path / "predictions.json", content), VOCABULARY)
    assert file.match_image_ids(wb.SceneGraphs.concat(images)) == {"18": "17"}


@pytest.mark.parametrize(
    "change",
    [
        {"id": 17},
        {"id": 17.0},
        {"id": "images/17.JPG"},
        {"labels": [[1.0], [2.0]], "pairs": [["0", "1"]]},
        {
            "boxes": [BOXES],
            "pairs": [0, 1],
            "predicate_scores": IMAGE_RECORD["predicate_scores"][0],
        },
        {"background_scores": None},
    ],
    ids=str,
)
def test_predictions_are_read_as_other_tools_write_them(tmp_path, dataset, change):
    text = "\ufeff" + json.dumps({"Task": "SGCls", "Images": [IMAGE_RECORD | change]})
    scores = wb.evaluate_predictions(write_content(tmp_path / "a.json", text), dataset, nrf=0.5)
    assert (scores["R@20"], scores.about["task"], scores.about["notes"]) == (100, "sgcls", [])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": [1.5, 2]}, "labels must be whole numbers"),
        ({"pairs": [[0, 0.9]]}, "pairs must be whole numbers"),
        ({"background_scores": [0.1, 0.2]}, "one background score"),
        ({"background_scores": [-3]}, "not logits"),
        ({"boxes": [[1, 2, 3, None]] * 2}, "boxes must be finite"),
    ],
    ids=str,
)
def test_invalid_predictions_are_rejected_with_file_record_and_cause(tmp_path, change, message):
    with pytest.raises(wb.WorkbenchError, match=f"a.json, image 17: .*{message}"):
        read_predictions(
            write_content(tmp_path / "a.json", {"images": [IMAGE_RECORD | change]}), VOCABULARY
        )


@pytest.mark.parametrize(
    ("images", "task", "note"),
    [
        ([IMAGE_RECORD | {"label_scores": None}], "sgdet", "count as 1: 17"),
        ([IMAGE_RECORD | {"labels": [3, 2]}], "predcls", "which differ from those of"),
        ([IMAGE_RECORD, IMAGE_RECORD | {"id": "18"}], "sgdet", "not in the test split: 18"),
    ],
)
def test_defaults_and_ignored_records_are_logged(tmp_path, dataset, caplog, images, task, note):
    scores = wb.evaluate_predictions(
        write_content(tmp_path / "a.json", {"images": images}), dataset, task=task
    )
    [actual_note] = scores.about["notes"]
    assert note in actual_note
    assert actual_note in caplog.text


def test_a_predictions_file_keeps_its_warnings(tmp_path):
    write_predictions(tmp_path / "a.json", [], VOCABULARY, "sgdet", "none", warnings=["A caveat."])
    assert read_predictions(tmp_path / "a.json").warnings == ("A caveat.",)


def test_a_file_that_names_only_its_predicates_is_read_by_those_names(tmp_path, dataset):
    content = {"predicates": ["riding", "on", "wearing"], "images": [IMAGE_RECORD]}
    assert (
        wb.evaluate_predictions(write_content(tmp_path / "a.json", content), dataset)["R@20"] == 0
    )


def test_sgb_file_is_rescaled_reranked_and_scored(tmp_path, dataset):
    path = write_content(tmp_path / "custom_prediction.json", SGB_PREDICTIONS)
    with pytest.raises(wb.WorkbenchError, match=r"needs the custom_data_info\.json"):
        read_predictions(path)
    write_content(tmp_path / "custom_data_info.json", SGB_INFO)
    predicted = read_predictions(path).select_images(dataset.split("test"))["17"]
    assert (predicted.objects.boxes[:2].tolist(), predicted.pairs.tolist()) == (
        BOXES,
        [[0, 1], [0, 2]],
    )
    scores = wb.evaluate_predictions(path, dataset)
    assert (scores["R@20"], scores.about["task"]) == (100, "sgdet")

    with pytest.raises(wb.WorkbenchError, match="needs the image file"):
        wb.Analysis(path)
    edges = wb.Analysis(path, photos=tmp_path / "images").scene().table()
    assert edges["predicate"].tolist() == ["riding", "wearing"]
    write_content(tmp_path / "custom_data_info.json", SGB_INFO | {"max_size_test": 500})
    with pytest.raises(wb.WorkbenchError, match=r"image 17: .* 500 × 250.*min_size_test"):
        wb.evaluate_predictions(path, dataset)


def mutate_value(value, rng):
    """Replace, drop or duplicate one part of a JSON value."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice([*UNEXPECTED_VALUES, [value], [value, value]])
    value, key = (
        value.copy(),
        rng.choice([*value] if isinstance(value, dict) else range(len(value))),
    )
    if rng.random() < 0.15:
        del value[key]
    else:
        value[key] = mutate_value(value[key], rng)
    return value


def corrupt_content(content, rng):
    if not isinstance(content, str) and rng.random() < 0.85:
        return json.dumps(mutate_value(content, rng)).encode()
    text = (content if isinstance(content, str) else json.dumps(content)).encode()
    index = rng.randrange(len(text))
    insertion = rng.choice([b"", b"-", b",", b'"', b"\n", b"e99", b"nan", b"\0", rng.randbytes(2)])
    return text[:index] + insertion + text[index + rng.choice([0, 1, 5, 999]) :]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("boxes.json", NATIVE_BOXES),
        ("boxes.json", COCO | {"annotations": DETECTIONS}),
        ("boxes.json", DETECTIONS),
        ("boxes.csv", BOXES_CSV),
        (
            "predictions.json",
            {
                "task": "sgdet",
                "classes": [*VOCABULARY.classes[1:]],
                "images": [IMAGE_RECORD | {"file": "a"}],
            },
        ),
        ("custom_prediction.json", SGB_PREDICTIONS),
        ("custom_data_info.json", SGB_INFO | {"min_size_test": 600}),
    ],
    ids=lambda value: value if str(value).endswith((".json", ".csv")) else "",
)
def test_corrupt_files_raise_only_workbench_errors(
    tmp_path, unannotated_images, dataset, name, content
):
    rng, success_count = random.Random(0), 0
    write_content(tmp_path / "custom_data_info.json", SGB_INFO)
    sgb_path = write_content(tmp_path / "custom_prediction.json", SGB_PREDICTIONS)
    for _ in range(200):
        (path := tmp_path / name).write_bytes(corrupt_content(content, rng))
        with suppress(wb.WorkbenchError):
            if name.startswith("boxes"):
                attach_user_boxes(unannotated_images, path, VOCABULARY)
            else:
                read_predictions(sgb_path if "info" in name else path, VOCABULARY).select_images(
                    dataset.split("test")
                )
            success_count += 1
    assert 0 < success_count < 200


def test_file_name_takes_precedence_over_id_without_image_files(tmp_path):
    images = [
        wb.SceneGraphs.single(name, BOXES, [1, 2], [(0, 1, predicate)])
        for name, predicate in (("5", 2), ("17", 1))
    ]
    files = {("test", "5"): "17.jpg", ("test", "17"): "40.jpg"}
    dataset = wb.Dataset(
        "two", VOCABULARY, {"test": wb.SceneGraphs.concat(images)}, file_names=files
    )
    (tmp_path / "a.json").write_text(json.dumps({"images": [IMAGE_RECORD | {"file": "17.jpg"}]}))
    scores = wb.evaluate_predictions(tmp_path / "a.json", dataset)
    assert (scores["R@20"], scores.about["missing_images"]) == (50, ["17"])
