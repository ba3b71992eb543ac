"""Evaluation of predictions files."""

import json

import pytest
import torch

import workbench as wb
from tests.support.paths import PARITY_DIRECTORY

CASE_DIRECTORY = PARITY_DIRECTORY / "evaluator"


def test_sgb_zero_shot_list_is_an_option(cli, tmp_path):
    torch.save(
        torch.tensor(wb.load_dataset(CASE_DIRECTORY / "vg").split("test").triplets),
        tmp_path / "list",
    )
    options = {
        "data": CASE_DIRECTORY / "vg",
        "predictions": CASE_DIRECTORY / "predcls.json",
        "zero_shot": tmp_path / "list",
    }
    result = json.loads(cli("evaluate", "--json", **options))
    assert result["zR@50"] == result["R@50"]


def write_edited_file(tmp_path, change):
    content = json.loads((CASE_DIRECTORY / "predcls.json").read_text())
    change(content["images"])
    (tmp_path / "edited.json").write_text(json.dumps(content))
    return tmp_path / "edited.json"


def test_missing_images_score_zero_and_are_listed(tmp_path):
    full = wb.evaluate_predictions(CASE_DIRECTORY / "predcls.json", CASE_DIRECTORY / "vg")
    partial = wb.evaluate_predictions(
        write_edited_file(tmp_path, lambda images: images.__delitem__(slice(30))),
        CASE_DIRECTORY / "vg",
    )
    assert partial.about["images"] == full.about["images"]
    assert 0 < partial["R@100"] < full["R@100"]
    assert len(partial.about["missing_images"]) > 20


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda images: images[0].update(pairs=[[0, 99]] * len(images[0]["pairs"])),
            "boxes from 0",
        ),
        (
            lambda images: [row.pop() for row in images[0]["predicate_scores"]],
            "needs 8 predicate scores",
        ),
        (lambda images: images[0]["predicate_scores"][0].__setitem__(1, -3), "not logits"),
        (lambda images: images.append(images[0]), "twice"),
        (lambda images: images[0].pop("labels"), "image 4031: it lacks labels"),
        (lambda images: images[0]["pairs"].__setitem__(0, images[0]["pairs"][1]), "listed twice"),
        (lambda images: images[0]["labels"].__setitem__(0, 0), "from 1 to 12"),
        (lambda images: [images[0][key].reverse() for key in ("boxes", "labels")], "data's order"),
        (lambda images: images.clear(), "no image of the test split"),
    ],
)
def test_invalid_predictions_file_is_rejected(tmp_path, change, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.evaluate_predictions(
            write_edited_file(tmp_path, change), CASE_DIRECTORY / "vg", task="predcls"
        )
