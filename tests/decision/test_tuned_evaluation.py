"""Brief evaluation of decisions, and the evaluate command with a tuned decision."""

import json

import pytest

import workbench as wb


def test_brief_scores_equal_the_full_ones(tiny_run):
    (full,), (brief,) = (
        tiny_run().compare([wb.Decision("te")], brief=is_brief) for is_brief in (False, True)
    )
    expected = {name: full[name] for name in brief.metrics}
    assert brief.metrics == pytest.approx(expected, nan_ok=True)


def test_evaluate_command_tunes_within_an_effect_and_reports_intervals(
    cli, tiny_run, small_demo, tmp_path
):
    data = wb.save_dataset(small_demo, tmp_path / "data")
    arguments = "evaluate", "--data", data, "--checkpoint", tiny_run().path, "--json"
    baseline, tuned = (
        json.loads(cli(*arguments, *options))
        for options in ([], ["--tuned", "--gain", "--effect=te"])
    )
    assert wb.Decision(**tuned["decision"]).effect == "te"
    assert tuned["gain"]["mR@100"]["value"] == pytest.approx(
        tuned["mR@100"] - baseline["mR@100"], abs=1e-3
    )
    assert "--tuned chooses" in cli(*arguments, "--tuned", tau=1, fails=True)
