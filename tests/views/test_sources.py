"""The views under every adjustment, and on one-branch models, images and predictions files."""

import json
import re
from dataclasses import replace

import nbformat
import numpy as np
import papermill
import plotly.graph_objects as go
import pytest

import workbench as wb
from tests.support import stub_detector
from tests.support.paths import (
    REPOSITORY_ROOT,
)
from tests.support.stub_detector import write_stub_image
from workbench.common import ragged
from workbench.decision.formats.json_format import write_predictions
from workbench.detection.open_vocabulary import OpenVocabularyDetector
from workbench.models.frequency import FrequencyModel

NOTEBOOK = REPOSITORY_ROOT / "notebooks" / "07-your-photo.ipynb"
ADJUSTED = [
    {"effect": "none", "tau": 0.8},
    {"effect": "none", "tau": 3, "knee": 2, "smoothing": 20},
    {"effect": "none", "foreground": 1, "nrf": 0.9},
    {"effect": "tde", "strength": 0.4, "tau": 0.3, "foreground": 0.5},
]


@pytest.fixture(autouse=True)
def _detector(monkeypatch):
    monkeypatch.setattr(OpenVocabularyDetector, "_detect_batch", stub_detector.detect_objects)


def visit_every_tab(explorer):
    """Open each tab, validate the static figures, and return the static output as text."""
    for tab in [*range(len(explorer.tabs)), 0]:
        explorer.tab_container.selected_index = tab
    assert explorer.state.error.html == ""
    parts = wb.explore(explorer.analysis, live=False).render_static()
    return "".join(
        str(go.Figure(part.to_dict()).layout) if isinstance(part, go.Figure) else part
        for part in parts
    )


@pytest.mark.parametrize("controls", ADJUSTED, ids=str)
def test_every_view_applies_adjustments(tiny_run, controls):
    run = tiny_run()
    if "nrf" in controls:  # a threshold that drops half of the image's pairs
        background = next(run.predict(run.split()["test-1"])).background
        controls = controls | {"nrf": float(np.median(background))}
    decision = wb.Decision(**controls)
    analysis = wb.Analysis(run, image="test-1", top=20, **controls)
    expected, dashboard = run.evaluate(decision), analysis.dashboard()
    actual = dashboard.table()[decision.format_name()]
    assert actual.to_dict() == pytest.approx({name: expected[name] for name in actual.index})

    predictions = next(run.predict(run.split()["test-1"], decision))
    edges, pair = analysis.scene().graph().edges, tuple(predictions.pairs[0])
    assert edges["score"].to_numpy() == pytest.approx(predictions.triplet_scores[:20], abs=1e-5)
    assert analysis.what_if().graphs["after"].edges["score"].to_numpy() == pytest.approx(
        edges["score"].to_numpy(), abs=1e-5
    )
    causal, best = analysis.causal(pair), edges["predicate"][0]
    assert causal.table().iloc[:, -1].idxmax() == best
    assert (
        f"{decision.format_name().partition('+NRF')[0]} predicts <b>{best}</b>"
        in causal.render_summary()
    )
    assert f"(score {edges['score'][0]:.2g})" in causal.render_summary()


def test_the_causal_view_shows_the_strength_and_the_prior(tiny_run):
    causal = wb.Analysis(tiny_run(), strength=0.5, tau=0.3).causal()
    assert causal.formula == "TDE = Y(x, z) − 0.5 · Y(x̄, z) − 0.3 · log prior"
    real, counterfactual, difference = causal.table()["Y"].to_numpy().T
    assert difference == pytest.approx(real - 0.5 * counterfactual)
    assert len(go.Figure(causal.branches().to_dict()).data) == 4 * 3 + 1


def test_sliders_update_analysis_and_strength_persists(tiny_run):
    explorer = wb.explore(tiny_run(), tiny_run(model="freq"), effect="tde", tau=0.25, live=True)
    sliders = explorer.controls.adjustments
    assert sliders["tau"].value == 0.25
    sliders["strength"].value, sliders["foreground"].value = 0.5, 1
    assert explorer.analysis.name == "TDE(0.5)+LA(0.25)+FG"
    sliders["knee"].value = 2
    assert explorer.analysis.name == "TDE(0.5)+LA(0.25)+knee(2)+FG"
    visit_every_tab(explorer)
    sliders["knee"].value = None
    explorer.controls.run.value = 1
    assert (sliders["strength"].disabled, explorer.analysis.name) == (
        True,
        "LA(0.25)+FG (freq, ce)",
    )
    explorer.controls.run.value, explorer.controls.effect.value = 0, "te"
    assert (sliders["strength"].disabled, sliders["strength"].value) == (False, 0.5)
    with pytest.raises(wb.WorkbenchError, match="no strength"):
        explorer.analysis.choose(effect="none", strength=0.5)


def test_changes_of_tau_and_threshold_read_no_evidence(tiny_run, monkeypatch):
    explorer = wb.explore(tiny_run(), tau=0.1, live=True)
    explorer.tab_container.selected_index = 3
    monkeypatch.setattr(explorer.analysis.source, "_iterate_evidence", None)
    controls = explorer.controls
    for slider in controls.threshold, *map(controls.adjustments.get, ["tau", "knee", "foreground"]):
        slider.value = 0.7
    assert explorer.view.name == "TDE+LA(0.7)+knee(0.7)+FG(0.7)+NRF(0.7)"


@pytest.mark.parametrize(
    ("step", "text"), [(3, "the factual model"), (None, "No pair is proposed.")]
)
def test_a_model_that_proposes_few_pairs_or_none_opens_in_every_tab(
    tiny_run, monkeypatch, step, text
):
    run, observe = tiny_run(model="freq", seed=step or 9), FrequencyModel.prepare_inference

    def propose_pairs(model, objects, *arguments):
        pairs = ragged.enumerate_ordered_pairs(objects.graphs.box_counts)
        proposed_pairs = pairs[(pairs[:, 1] - pairs[:, 0]) == (step or 0)]
        return observe(model, objects, *arguments)._replace(proposed_pairs=proposed_pairs)

    monkeypatch.setattr(FrequencyModel, "prepare_inference", propose_pairs)
    explorer = wb.explore(run, tau=0.5, foreground=0.5, live=True)
    assert text in visit_every_tab(explorer)
    scene = explorer.analysis.scene()
    subjects, objects, _ = run.split()[scene.image].relations.T
    is_omitted = (objects - subjects != (step or 0)).tolist()
    assert (scene.table()["debiased"] == "not proposed").tolist() == is_omitted
    assert any(is_omitted)
    explorer.tab_container.selected_index = 1
    explorer.tabs[1].pair_dropdowns[0].value, explorer.tabs[1].pair_dropdowns[1].value = 1, 0
    assert "does not propose it" in explorer.tabs[1].summary.html
    explorer.tab_container.selected_index, editor = 2, explorer.tabs[2]
    editor.box.value, editor.remove.value = 2, True
    assert "2 removed" in editor.summary.html


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "imp"},
        {"model": "kern"},
        {"model": "penet"},
        {"model": "transformer", "fusion": "none"},
        {"model": "px2graph", "steps": 2, "epochs": None},
    ],
    ids=lambda settings: settings["model"],
)
def test_every_one_branch_model_opens_in_every_tab(tiny_run, settings):
    assert "no causal graph" in visit_every_tab(wb.explore(tiny_run(**settings), tau=1, live=True))


def test_image_files_open_without_annotations(tmp_path):
    for objects in 4, 1, 0:
        write_stub_image(tmp_path / f"{4 - objects}.png", objects)
    explorer = wb.explore(wb.Run("default"), photos=tmp_path, live=True)
    assert explorer.tab_container.titles == ("Scene", "Causal graph", "What if")
    text = visit_every_tab(explorer)
    assert "10 predicted" in text
    assert "unannotated" not in text
    decision = wb.Decision("tde", top=10)
    expected = wb.predict(tmp_path / "0.png", decision=decision, unfiltered=True)[0].table()
    assert explorer.analysis.scene().table()["predicate"].tolist() == [*expected["predicate"]]
    explorer.tabs[0].relation_table.handle_message({"key": "2 1"})
    assert explorer.analysis.selection == ("debiased", 2, 1)
    for _ in range(2):
        explorer.image_controls.step_buttons[1].click()
        assert "There is no pair of boxes." in visit_every_tab(explorer)
    with pytest.raises(wb.WorkbenchError, match="no annotation"):
        explorer.analysis.dashboard()


def test_unlabelled_boxes_open_with_a_model_that_cannot_label_them(tmp_path):
    boxes = [[60, 10, 120, 70], [30, 40, 170, 99]]
    analysis = wb.Analysis(
        wb.Run("default"), photos=write_stub_image(tmp_path / "a.png"), boxes=boxes
    )
    assert analysis.what_if().graphs["after"].box_names == ["person 0", "horse 1"]


def test_upload_opens_explorer_and_invalid_upload_keeps_it(tmp_path):
    uploader, content = (
        wb.upload(live=True, top=5),
        write_stub_image(tmp_path / "a.png").read_bytes(),
    )
    uploader.receive_chunk({"name": "../mine.png", "first": True, "last": False}, content[:50])
    assert uploader.explorer is None
    uploader.receive_chunk({"name": "../mine.png", "first": False, "last": True}, content[50:])
    uploader.explorer.controls.adjustments["tau"].value = 0.5
    uploader.receive_chunk({"name": "<b>.png", "first": True, "last": True}, b"text")
    assert re.search(r"Cannot read the \w+ (file )?_b_\.png", uploader.error.html)
    assert uploader.explorer.analysis.image == "_mine"
    uploader.receive_chunk({"name": "next.png", "first": True, "last": True}, content)
    assert repr(uploader.explorer.analysis) == "Analysis(TDE+LA(0.5), top 5, image next)"
    assert (uploader.view.image, uploader.analysis.image) == ("next", "next")
    assert (uploader.error.html, uploader.explorer.image_controls.image.value) == ("", "next")


def test_predictions_file_scores_equal_evaluate(tiny_run, small_demo, tmp_path):
    run, files = tiny_run(), []
    for effect in "none", "tde":
        predictions = run.predict(run.split()[1:], wb.Decision(effect))
        files.append(tmp_path / f"{effect}.json")
        write_predictions(files[-1], predictions, run.vocabulary, "predcls", effect)
    explorer = wb.explore(*files, data=small_demo, nrf=0.9, live=True)
    assert explorer.tab_container.titles == ("Scene", "Dashboard")
    for index, nrf in enumerate([0.9, None]):
        explorer.controls.run.value = index
        visit_every_tab(explorer)
        expected = wb.evaluate_predictions(files[index], small_demo, nrf=nrf)
        assert explorer.analysis.dashboard().debiased.bins == pytest.approx(expected.bins)
        assert explorer.controls.threshold.disabled == (nrf is None)
    assert "NaN" not in explorer.analysis.scene().graph().save(tmp_path / "g.json").read_text()
    analysis = explorer.analysis
    for invalid_call, message in [
        (analysis.causal, "needs a run"),
        (lambda: analysis.choose(tau=1), "need a run"),
        (lambda: analysis.choose(nrf=0.5), "factual"),
        (lambda: wb.Analysis(run, files[0], data=small_demo), "A run takes its own"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            invalid_call()


def test_triplet_list_opens_and_its_scores_equal_evaluate():
    case = REPOSITORY_ROOT / "tests" / "cases" / "triplet-list"
    path, data = case / "relationship_det_result.mat", case / "data"
    explorer = wb.explore(path, data=data, live=True)
    visit_every_tab(explorer)
    expected = wb.evaluate_predictions(path, data)
    actual = explorer.analysis.dashboard().table().iloc[:, -1].to_dict()
    assert actual == pytest.approx({name: expected[name] for name in actual}, nan_ok=True)


def test_run_and_file_are_scored_on_same_sample(tiny_run, tmp_path):
    run, file = tiny_run(seed=6), tmp_path / "theirs.json"
    predictions = run.predict(run.split(), wb.Decision("te"))
    write_predictions(file, predictions, run.vocabulary, "predcls", "te")
    explorer = wb.explore(run, file, effect="te", tau=1, foreground=1, budget=200_000, live=True)
    run_scores = explorer.analysis.choose(tau=0, foreground=0).dashboard().debiased
    explorer.controls.run.value = 1
    file_scores = explorer.analysis.dashboard().debiased
    assert file_scores.about["images"] == run_scores.about["images"] < len(run.split())
    assert np.array_equal(file_scores.relations["R"], run_scores.relations["R"])
    assert "as written (theirs)" in visit_every_tab(explorer)
    assert "needs a run" in explorer.tabs[1].notice.html

    reversed_explorer = wb.explore(file, run, live=True)
    reversed_explorer.controls.run.value = 1
    assert "the factual model" in visit_every_tab(reversed_explorer)


def test_in_memory_prediction_scores_equal_evaluate(tiny_run, small_demo):
    run, decision = tiny_run(), wb.Decision("tde")
    complete = wb.Predictions.concat([*run.predict(run.split(), decision)])
    dicts = [
        {
            "id": predictions.objects.ids[0],
            "boxes": predictions.objects.boxes,
            "labels": predictions.objects.labels,
        }
        | {"pairs": predictions.pairs[::-1], "predicate_scores": predictions.predicate_scores[::-1]}
        for predictions in complete
    ]
    expected = run.evaluate(decision)
    explorer = wb.explore(
        complete, run.predict(run.split(), decision), dicts, data=small_demo, live=True
    )
    for index in range(3):
        explorer.controls.run.value = index
        scores = explorer.analysis.dashboard().debiased
        assert scores["mR@20"] == pytest.approx(expected["mR@20"])
        assert scores.bins == pytest.approx(expected.bins)
    assert "as written (predictions 3)" in visit_every_tab(explorer)
    truncated = replace(complete, predicate_scores=complete.predicate_scores[:, :3])
    for sources, message in [
        ([complete], "Give data="),
        ([run, [complete, complete]], "twice"),
        ([run, truncated], "other classes or predicates"),
        ([run, dicts[0]], "a dict for each image"),
        ([run, 3], "runs or predictions, not 3"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.Analysis(*sources)


def test_predictions_file_resolves_moved_images_and_tolerates_missing_ones(tmp_path):
    wb.predict(write_stub_image(tmp_path / "old" / "in" / "a.png")).save(
        tmp_path / "old" / "said.json"
    )
    moved = (tmp_path / "old").rename(tmp_path / "new")
    assert wb.Analysis(moved / "said.json").scene().background.has_image
    (moved / "in" / "a.png").unlink()
    explorer = wb.explore(moved / "said.json", live=True)
    assert "no image file" in visit_every_tab(explorer)
    assert np.all(np.array(explorer.analysis.scene().background.size) > (190, 95))


def test_under_papermill_the_notebook_is_static(tmp_path):
    assert not any(cell.get("outputs") for cell in nbformat.read(NOTEBOOK, 4).cells)
    boxes = {"boxes": [[30, 10, 500, 599], [160, 15, 370, 170]], "labels": ["person", "hat"]}
    (tmp_path / "boxes.json").write_text(json.dumps(boxes))  # so that no detector is needed
    parameters = {"out": str(tmp_path), "boxes": "boxes.json"}
    notebook = papermill.execute_notebook(
        NOTEBOOK, tmp_path / "executed.ipynb", parameters, cwd=tmp_path, progress_bar=False
    )
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    kinds = [kind for output in outputs for kind in output.get("data", {})]
    assert kinds.count("application/vnd.plotly.v1+json") == 6
    assert not [kind for kind in kinds if "widget" in kind]
    assert "wear" in (tmp_path / "figures" / "your-photo.svg").read_text()
