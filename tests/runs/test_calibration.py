"""Calibrated scores, and the filtered graph that `predict` displays."""

import shutil
from dataclasses import astuple

import numpy as np
import pytest

import workbench as wb
from tests.support import stub_detector
from tests.support.stub_detector import STUB_DETECTIONS, write_stub_image
from workbench.decision.cleanup import remove_duplicates
from workbench.detection.open_vocabulary import OpenVocabularyDetector
from workbench.runs import calibration
from workbench.runs.calibration import (
    SHIPPED_CALIBRATIONS,
    Calibration,
    calibrate,
    find_calibration,
    find_correct_relations,
)
from workbench.runs.displayed_graph import GraphFilter

DUPLICATE_DETECTIONS = [
    ("person", 0.55, [0.32, 0.10, 0.58, 0.35]),
    ("helmet", 0.35, [0.40, 0.08, 0.52, 0.19]),
]


@pytest.fixture(scope="module")
def default_run():
    return wb.Run("default")


@pytest.fixture
def image_path(tmp_path, monkeypatch):
    """An image in which the stub detects a rider and his hat twice each."""
    detections = sorted(STUB_DETECTIONS + DUPLICATE_DETECTIONS, key=lambda row: -row[1])
    monkeypatch.setattr(stub_detector, "STUB_DETECTIONS", detections)
    monkeypatch.setattr(OpenVocabularyDetector, "_detect_batch", stub_detector.detect_objects)
    return write_stub_image(tmp_path / "a.png")


def test_probabilities_of_a_worked_example():
    probabilities = Calibration(0.5, 0, "", 0).compute_probabilities(np.array([1, 1 / 9, 0]))
    assert probabilities == pytest.approx([0.5, 0.25, 0], abs=1e-9)


@pytest.mark.parametrize(
    ("fitted", "expected_scores"),
    [(None, [0.45, 0.09]), (Calibration(1, 0, "", 0), [0.45 / 1.45])],
)
def test_weak_relations_and_weak_isolated_boxes_are_omitted(fitted, expected_scores):
    boxes = np.arange(5)[:, None] * 20 + [0, 0, 9, 9]
    scores = [1, 0.1, 0.5, 0.1, 0.3]
    image = wb.SceneGraphs.from_arrays(["a"], [5], boxes, [1] * 5, scores=scores)
    predicate_scores = np.array([[0.1, 0.9], [0.1, 0.9], [0.9, 0.1]], np.float32)
    predictions = wb.Predictions(image, np.array([[0, 2], [0, 3], [0, 1]]), predicate_scores, None)
    displayed = GraphFilter("sgdet", ["background", "dog"], fitted)(predictions)
    assert displayed.scores == pytest.approx(expected_scores)
    assert displayed.box_indices.tolist() == ([0, 2, 4] if fitted else [0, 2, 3, 4])


def test_table_is_filtered_and_names_the_boxes_of_the_predictions(default_run, image_path):
    [graph] = wb.predict(image_path, checkpoint=default_run)
    table = graph.table()
    names = {*table["subject"], *table["object"]}
    assert sorted(name.split()[0] for name in names) == ["hat", "horse", "person", "sky"]
    labels = graph.predictions.objects.labels
    assert names < {f"{default_run.vocabulary.classes[x]} {box}" for box, x in enumerate(labels)}
    assert len({*map(frozenset, table[["subject", "object"]].to_numpy())}) == len(table)
    assert table["score"].is_monotonic_decreasing
    assert table["score"].min() >= 0.1
    assert graph.to_networkx().number_of_edges() == len(graph.predictions.pairs) == 30

    [limited] = wb.predict(image_path, checkpoint=default_run, decision=wb.Decision(top=3))
    assert limited.table().equals(table[:3])
    assert len(limited.predictions.pairs) == 3
    [unfiltered] = wb.predict(image_path, checkpoint=default_run, unfiltered=True)
    assert unfiltered.table()["score"].tolist() == graph.predictions.triplet_scores.tolist()


def test_unfiltered_changes_the_page_and_not_the_json(cli, image_path, tmp_path):
    for name, flags in ("default", []), ("raw", ["--unfiltered"]):
        for suffix in "json", "html":
            cli("predict", image_path, *flags, out=tmp_path / f"{name}.{suffix}")
    assert (tmp_path / "default.json").read_bytes() == (tmp_path / "raw.json").read_bytes()
    page, raw_page = ((tmp_path / f"{name}.html").read_text() for name in ("default", "raw"))
    assert ("helmet" in page, "helmet" in raw_page) == (False, True)
    assert ("is the probability" in page, "is the probability" in raw_page) == (True, False)


def test_shipped_calibration_applies_only_to_what_it_was_fitted_on(default_run):
    expected = SHIPPED_CALIBRATIONS["sgdet", "baseline"]
    assert find_calibration(default_run, "sgdet", wb.Decision(nrf=0.9, top=5)) == expected
    assert find_calibration(default_run, "sgdet", wb.Decision("tde")) is None
    assert find_calibration(default_run, "sgcls", wb.Decision()) is None
    assert find_calibration(wb.Run("default", max_boxes=5), "sgdet", wb.Decision()) is None


def test_fit_matches_the_correct_count_and_moves_with_the_run(
    tiny_run, small_demo, tmp_path, monkeypatch
):
    monkeypatch.setattr(calibration, "MIN_EXAMPLE_COUNT", 2)
    run = wb.Run(shutil.copytree(tiny_run().path, tmp_path / "run"), small_demo)
    fitted = calibrate(run)
    expected_count = correct_count = 0
    for targets in run.split("val"):
        distinct, _ = remove_duplicates(next(run.predict(targets)), "predcls", ())
        expected_count += fitted.compute_probabilities(distinct.triplet_scores).sum()
        correct_count += find_correct_relations(targets, distinct).sum()
    assert expected_count == pytest.approx(correct_count, rel=0.01)  # a logistic fit's identity

    moved = wb.Run(run.path.rename(tmp_path / "moved"))
    assert find_calibration(moved, "predcls", wb.Decision(top=3)) == fitted
    assert find_calibration(moved, "predcls", wb.Decision(tau=1)) is None
    monkeypatch.setattr(calibration, "MIN_EXAMPLE_COUNT", 10_000)
    with pytest.raises(wb.WorkbenchError, match="requires 10000 correct"):
        calibrate(wb.Run(moved.path, small_demo))


def test_command_stores_the_calibration_of_its_decision(cli, tiny_run, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "MIN_EXAMPLE_COUNT", 2)
    run_path = shutil.copytree(tiny_run().path, tmp_path / "run")
    output = cli("calibrate", checkpoint=run_path, data="demo", tau=0.1)
    fitted = find_calibration(wb.Run(run_path), "predcls", wb.Decision(tau=0.1))
    assert f"slope {fitted.slope}, bias {fitted.bias}" in output


@pytest.mark.quality
@pytest.mark.parametrize(("task", "data"), [("sgdet", "vrd-photos"), ("predcls", "vrd")])
def test_shipped_calibration_is_the_fit_to_its_validation_split(
    real_data, tmp_path, monkeypatch, task, data
):
    monkeypatch.setattr(calibration, "get_writable_directory", lambda _: tmp_path)
    fitted = calibrate(wb.Run("default", real_data(data), task=task, precision="fp32"))
    assert astuple(fitted) == pytest.approx(
        astuple(SHIPPED_CALIBRATIONS[task, "baseline"]), abs=0.01
    )
