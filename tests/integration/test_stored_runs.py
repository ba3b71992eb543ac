"""Runs of each released format reproduce their recorded scores. Never regenerate them."""

import json

import numpy as np
import pytest

import workbench as wb
from tests.support.paths import STORED_DIRECTORY
from tests.support.runs import read_run_metadata
from workbench.data.synthetic.demo import generate_demo
from workbench.runs.storage.metadata import RUN_FORMAT


@pytest.mark.parametrize("version", range(1, RUN_FORMAT + 1))
def test_stored_run_reproduces_its_recorded_outputs(version, tmp_path):
    directory = STORED_DIRECTORY / f"format-{version}"
    data = generate_demo(train_count=20, test_count=3)
    assert read_run_metadata(directory / "run")["format"] == version
    run = wb.Run(directory / "run", data)
    expected = json.loads((directory / "wanted.json").read_text())

    predictions = wb.Predictions.concat(list(run.predict(data.split("test"), wb.Decision("te"))))
    assert predictions.pairs[:8].tolist() == expected["pairs"]
    np.testing.assert_allclose(predictions.predicate_scores[:8], expected["scores"], atol=1e-5)
    scores = run.evaluate(wb.Decision("te"))
    actual = {name: scores[name] for name in expected["metrics"]}
    assert actual == pytest.approx(expected["metrics"], abs=1e-3)
    assert len(run.history) == 3

    assert run.model.predicate_counts.sum() == len(run.split("train").relations)  # used by tau
    assert wb.train(data, tmp_path, init=run.path, steps=1).history


def test_a_grid_keeps_the_released_directory_name_for_generated_data(tmp_path):
    study = wb.Study(generate_demo(train_count=20, test_count=3), out=tmp_path)
    for intervention in "standard", "paper":
        study.settings = {"intervention": intervention}
        [job] = wb.Grid(study, "predcls", "motifs", "sum", "TDE").jobs
        assert job.directory == tmp_path / "runs/predcls-motifs-sum-ce-seed0-bad0f4d9"
