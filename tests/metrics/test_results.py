"""Result tables and CSV files."""

from dataclasses import replace

import pandas as pd
import pytest

import workbench as wb
from tests.support.builders import (
    ON,
    RIDING,
    WEARING,
    build_predictions,
    build_scene,
    evaluate_images,
)
from tests.support.paths import PARITY_DIRECTORY

CASE_DIRECTORY = PARITY_DIRECTORY / "evaluator"


@pytest.fixture
def two_images():
    first, second = (
        build_scene([(0, 1, RIDING), (0, 2, WEARING), (2, 0, ON)]),
        build_scene([(0, 1, ON)], "b"),
    )
    return (
        (first, build_predictions(first, [(0, 1, ON, 0.9), (0, 2, WEARING, 0.9), (1, 2, ON, 0.3)])),
        (second, build_predictions(second, [(0, 1, ON, 0.3)], background=0.6)),
    )


def test_every_table_states_its_split_protocol_and_image_count(cli, tmp_path):
    text = cli(
        "evaluate",
        data=CASE_DIRECTORY / "vg",
        predictions=CASE_DIRECTORY / "sgcls.json",
        protocol="vrd",
    )
    assert "test split, 66 images, sgcls, vrd protocol" in text
    scores = wb.evaluate_predictions(CASE_DIRECTORY / "sgcls.json", CASE_DIRECTORY / "vg")
    assert "test split, 66 images, sgcls, release protocol" in wb.compare([scores]).attrs["caption"]
    wb.save_results([scores], tmp_path / "results.csv")
    row = pd.read_csv(tmp_path / "results.csv").iloc[0]
    assert (row["split"], row["protocol"], row["images"]) == ("test", "release", 66)


def test_csv_escapes_spreadsheet_formulas(tmp_path, two_images):
    scores = evaluate_images(*two_images)
    wb.save_results([replace(scores, about=scores.about | {"dataset": "=1+1"})], tmp_path / "a.csv")
    assert set(pd.read_csv(tmp_path / "a.csv")["dataset"]) == {"'=1+1"}
