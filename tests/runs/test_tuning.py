"""The search for a decision, and the storage of its result."""

import json
import os
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import workbench as wb
from workbench.runs import tuning


@pytest.fixture
def run(tiny_run, small_demo, tmp_path):
    source = tiny_run(features="layout").path
    ignored = shutil.ignore_patterns("evidence", "tuning")
    return wb.Run(shutil.copytree(source, tmp_path / "run", ignore=ignored), small_demo)


@pytest.fixture
def searches(monkeypatch):
    """Replace the search with a stub. The list grows by one decision for each search."""
    decisions = []

    def search_decisions(scorer, effect_groups):
        decisions.append(wb.Decision("te", tau=0.1 * (len(decisions) + 1), knee=2))
        return [decisions[-1]] * len(effect_groups)

    monkeypatch.setattr(tuning, "search_decisions", search_decisions)
    return decisions


def test_tuned_decision_is_stored_and_loads_without_the_data(run, monkeypatch):
    expected = run.tune("tde")
    monkeypatch.setattr(tuning, "search_decisions", None)
    assert wb.Run(run.path, run.dataset).tune("tde") == expected
    assert wb.Run(run.path).tune("tde") == expected  # its data was only in memory
    for other_run, effect in (wb.Run(run.path), "te"), (wb.Run(run.path, fill="zero"), "tde"):
        with pytest.raises(wb.WorkbenchError, match="needs validation data"):
            other_run.tune(effect)


def test_predict_uses_the_stored_decision(run, searches, cli, tmp_path):
    run.tune()
    (boxes := tmp_path / "boxes.csv").write_text("x1,y1,x2,y2,label\n1,1,9,9,cat\n5,5,30,20,car\n")
    output_path = tmp_path / "graph.json"
    output = cli(
        "predict", wb.sample_photo(), "--tuned", checkpoint=run.path, boxes=boxes, out=output_path
    )
    assert f"Tuned on {len(run.split('val'))} validation images" in output
    assert json.loads(output_path.read_text())["method"] == searches[0].format_name()


def test_other_validation_images_are_tuned_on_again(run, searches):
    training_decision = run.tune()
    stored = {"val": run.split("test")}
    other_decision = run.on(replace(run.dataset, stored=stored)).tune()
    assert [training_decision, other_decision] == searches
    assert wb.Run(run.path).tune() == training_decision


def test_decision_of_another_search_is_used_only_without_the_data(run, searches, monkeypatch):
    previous_decision = run.tune()
    monkeypatch.setattr(tuning, "SEARCH_SPACE", (*tuning.SEARCH_SPACE, "changed"))
    assert wb.Run(run.path).tune() == previous_decision
    assert [previous_decision, wb.Run(run.path, run.dataset).tune()] == searches


def test_damaged_decision_is_tuned_again_or_reported(run, searches):
    run.tune()
    [path] = (run.path / "tuning").iterdir()
    path.write_text(path.read_text().replace('"te"', '"tde"'))
    with pytest.raises(wb.WorkbenchError, match=f"{path.name} is damaged"):
        wb.Run(run.path).tune()
    assert run.tune() == searches[1]


def test_a_read_only_run_stores_its_decision_in_the_cache(run, searches, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(os, "access", lambda path, mode: (path, mode) != (run.path, os.W_OK))
    expected = run.tune()
    assert not (run.path / "tuning").exists()
    assert wb.Run(run.path).tune() == expected


def test_scores_record_that_their_decision_was_tuned(run, searches):
    decision = run.tune()
    tuned, untuned = run.compare([decision, wb.Decision()], "val")
    assert (tuned.provenance.is_tuned, untuned.provenance.is_tuned) == (True, False)
    assert "tuned on the validation split" in tuned.warnings[0]
    assert f"tuned on only {len(run.split('val'))} validation images" in tuned.warnings[1]
    assert untuned.warnings == []


@pytest.mark.parametrize("task", ["predcls", "sgcls"])
def test_frontiers_equal_the_full_evaluation(tiny_run, task):
    run = tiny_run(task=task)
    decision = wb.Decision("tde", strength=0.5, foreground=1)
    results = run.compare([tuning.set_tau(decision, tau) for tau in tuning.TAUS])
    expected = [(scores["R@100"], scores["mR@100"]) for scores in results]
    [frontier] = tuning.compute_frontiers(run.create_scorer("test"), [decision])
    np.testing.assert_allclose(frontier, expected)


def test_search_prefers_a_broad_peak_to_an_outlier(monkeypatch):
    recalls = np.array([10, 10, 31, 10, 10, 10, 10, 10, 29, 30, 29, 10])
    frontiers = np.stack([recalls, recalls], 1)[None]
    monkeypatch.setattr(tuning, "compute_frontiers", lambda *_: frontiers)

    def score_decisions(decisions, brief):
        return [{"F@100": decision.nrf == 0.9} for decision in decisions]

    scorer = SimpleNamespace(score_decisions=score_decisions)
    expected = wb.Decision(nrf=0.9, tau=2.4, knee=tuning.KNEE, smoothing=tuning.SMOOTHING)
    assert tuning.search_decisions(scorer, [["none"]]) == [expected]


def test_smoothed_scores_peak_between_the_measured_taus():
    f_scores = 30 - np.square(np.subtract([tuning.TAUS], 1.5))
    taus, [smoothed] = tuning.smooth_f_scores(f_scores)
    assert 1.5 not in tuning.TAUS
    assert taus[smoothed.argmax()] == 1.5


def test_a_model_without_counts_has_only_a_tau_of_zero():
    taus, smoothed = tuning.smooth_f_scores(np.array([[20.0], [30.0]]))
    assert taus == [0]
    np.testing.assert_allclose(smoothed, [[20], [30]])
