"""Parity with the recorded outputs of SGB, for ten small checkpoints and for its evaluator."""

import json

import numpy as np
import pytest

from tests.support.parity import (
    PARITY_HEADS,
    PARITY_MODELS,
    PARITY_TASKS,
    assert_api_parity,
    check_parity_image,
    count_parity_cases,
)
from tests.support.paths import PARITY_DIRECTORY


@pytest.mark.parametrize("task", PARITY_TASKS)
@pytest.mark.parametrize("model", [*PARITY_MODELS, *PARITY_HEADS])
def test_api_predictions_match_sgb(model, task):
    assert_api_parity(model, task)


@pytest.mark.parametrize(
    ("model", "task", "effect"),
    [
        ("motifs-sum", "sgdet", "tde"),
        ("vctree-gate", "sgcls", "te"),
        ("vtranse-sum", "predcls", "nie"),
        ("penet", "sgdet", "none"),
    ],
)
def test_cli_predictions_match_sgb(cli, tmp_path, model, task, effect):
    output_path = tmp_path / "out.json"
    checkpoint = PARITY_DIRECTORY / "checkpoints" / f"{model}.pth"
    cli(
        "predict",
        data=PARITY_DIRECTORY / "vg",
        checkpoint=checkpoint,
        task=task,
        effect=effect,
        precision="fp32",
        out=output_path,
    )
    keys = "boxes", "labels", "label_scores", "pairs", "predicate_scores"
    checked_counts = [
        check_parity_image(
            model, task, effect, image["id"], *(np.array(image[key]) for key in keys)
        )
        for image in json.loads(output_path.read_text())["images"]
    ]
    assert sum(checked_counts) == count_parity_cases(model, task, effect) > 0


@pytest.mark.parametrize("task", PARITY_TASKS)
def test_metrics_match_the_sgb_evaluator(cli, task):
    cases = PARITY_DIRECTORY / "evaluator"
    actual = json.loads(
        cli("evaluate", "--json", data=cases / "vg", predictions=cases / f"{task}.json")
    )
    assert actual["task"] == task
    for metric, value in json.loads((cases / "expected.json").read_text())[task].items():
        assert actual[metric] == pytest.approx(value, abs=0.001), metric
