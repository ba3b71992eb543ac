"""The causal graph of a pair, and the what-if view."""

from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.support.builders import record_effect_logits
from workbench.decision.effects import CONTRASTS


@pytest.mark.parametrize("fusion", ["sum", "gate"])
@pytest.mark.parametrize("effect", [*CONTRASTS, "none", "x2y"])
def test_table_outcome_equals_effect_logits(tiny_run, fusion, effect):
    run = tiny_run(fusion=fusion)
    analysis = wb.Analysis(run, effect=effect, image="test-1")
    table = analysis.causal((0, 1)).table()
    leading = [run.vocabulary.predicates.index(name) for name in table.index]
    expected = record_effect_logits(run, run.split()["test-1"], effect)[0]
    assert table["Y"].iloc[:, -1].to_numpy() == pytest.approx(expected[leading], abs=1e-4)
    predictions = next(run.predict(run.split()["test-1"], wb.Decision(effect)))
    assert predictions.predicates[(predictions.pairs == (0, 1)).all(1)] == leading[0]
    assert ("gate" in table) == (fusion == "gate")
    if fusion == "sum" and effect != "x2y":
        total = table["X → Y"] + table["I → Y"] + table["Z → Y"]
        assert total.to_numpy() == pytest.approx(table["Y"].to_numpy(), abs=1e-4)


@pytest.mark.parametrize(
    ("effect", "formula", "cut_count", "wiped"),
    [
        ("none", "The prediction is Y(x, z)", 0, 0),
        ("tde", "TDE = Y(x, z) − Y(x̄, z)", 2, 1),
        ("te", "TE = Y(x, z) − Y(x̄, z̄)", 1, 2),
        ("nie", "NIE = Y(x̄, z) − Y(x̄, z̄)", 3, 3),
        ("tie", "TIE = Y(x, z) − Y(x, z̄)", 1, 1),
        ("nde", "NDE = Y(x, z̄) − Y(x̄, z̄)", 2, 3),
    ],
)
def test_diagram_shows_both_conditions(tiny_run, effect, formula, cut_count, wiped):
    figure = wb.Analysis(tiny_run(), effect=effect).causal().figure()
    texts = [note.text for note in figure.layout.annotations]
    assert (formula in texts, texts.count("✕"), texts.count("wiped")) == (True, cut_count, wiped)


def test_summary_reports_zero_effect(tiny_run, small_demo):
    run = wb.Run(tiny_run().path, small_demo, intervention="release")
    assert "is zero here" in wb.Analysis(run, effect="nie").causal().render_summary()
    scene = wb.Analysis(run, effect="nie").scene()
    assert scene.graph().edges.empty
    assert "NIE = Y(x̄, z) − Y(x̄, z̄) is zero" in scene.notes[0]


@pytest.mark.parametrize("fusion", ["sum", "gate"])
@pytest.mark.parametrize(("effect", "wipe"), [("tde", "X"), ("tie", "Z"), ("te", "XZ")])
def test_intervention_that_cancels_the_effect_gives_no_relation(tiny_run, fusion, effect, wipe):
    view = wb.Analysis(tiny_run(fusion=fusion), effect=effect, tau=0.5).what_if(wipe=wipe)
    assert (len(view.graph("before").edges), len(view.graph("after").edges)) == (10, 0)
    assert view.table()["after"].isna().all()
    assert "wiped in both terms" in view.render_summary()


def test_model_without_causal_graph_shows_notice_and_rejects_effects(tiny_run):
    analysis = wb.Analysis(tiny_run(model="freq"))
    assert "no causal graph" in analysis.causal().figure().layout.annotations[0].text
    for invalid_call in lambda: analysis.choose(effect="tde"), lambda: analysis.what_if(wipe="X"):
        with pytest.raises(wb.WorkbenchError, match="no causal graph"):
            invalid_call()


def test_what_if_equals_prediction_on_edited_image(tiny_run):
    run = tiny_run()
    analysis = wb.Analysis(run, image="test-1")
    image, corners = run.split()["test-1"], [5, 5, 60, 40]
    labels, boxes = image.labels.copy(), image.boxes.copy()
    labels[1], boxes[2] = run.vocabulary.classes.index("kite"), corners
    edited = image.replace_boxes([len(boxes) - 1], boxes[1:], labels[1:], image.scores[1:])
    expected = next(run.predict(edited, wb.Decision("tde")))

    view = analysis.what_if(labels={1: "kite"}, boxes={2: corners}, remove=[0])
    predictions = view.sides["after"].predictions
    assert np.array_equal(predictions.pairs, expected.pairs + 1)
    assert predictions.predicate_scores == pytest.approx(expected.predicate_scores, abs=1e-6)
    unedited = analysis.what_if().table()
    assert unedited["before_score"].equals(unedited["after_score"])
    assert view.table()["before_score"].equals(unedited["before_score"])


@pytest.mark.parametrize(
    ("wipe", "condition"), [("X", (False, True)), ("Z", (True, False)), ("XZ", (False, False))]
)
def test_intervention_gives_counterfactual_outcome(tiny_run, wipe, condition):
    analysis = wb.Analysis(tiny_run(fusion="gate"), effect="none", image="test-1")
    evidence, after = (
        analysis.source.get_evidence("test-1"),
        analysis.what_if(wipe=wipe).sides["after"],
    )
    expected = evidence.scores(evidence.outcome(*condition))[0].numpy()
    assert after.predictions.predicate_scores[after.find_row((0, 1))] == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: a.what_if(labels={99: "kite"}), "no box 99"),
        (lambda a: a.what_if(labels={0: "yeti"}), "Unknown class 'yeti'"),
        (lambda a: a.what_if(boxes={0: [1, 2]}), "four numbers"),
        (lambda a: a.what_if(boxes={0: [9, 9, 1, 1]}), "negative"),
        (lambda a: a.what_if(remove=range(1, len(a.scene().graph().box_names))), "two boxes"),
        (lambda a: a.what_if(wipe="Y"), "Unknown node"),
        (lambda a: a.causal((1, 1)), "two different box indices"),
        (lambda a: a.choose(top=0), "from 1 to 100"),
        (lambda a: a.choose(nrf=2), "from 0 to 1"),
        (lambda a: a.choose(image="nope"), "no image"),
        (lambda a: a.choose(run=3), "not one of the runs"),
        (lambda a: a.choose(baseline="tde"), "Expected a decision"),
        (lambda a: a.causal(side="left"), "Unknown side"),
        (lambda a: a.dashboard().images(class_name="yeti"), "Unknown class_name 'yeti'"),
        (lambda a: a.dashboard().images("nope"), "Unknown predicate"),
        (lambda a: wb.Analysis("runs/demo"), "take runs"),
        (lambda a: wb.explore(a, split="val"), "Pass it without"),
    ],
)
def test_invalid_arguments_raise(tiny_run, call, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        call(wb.Analysis(tiny_run()))


def test_runs_on_different_data_are_rejected(tiny_run, small_demo):
    run = tiny_run()
    other = wb.Run(run.path, replace(small_demo.truth, name="other"))
    with pytest.raises(wb.WorkbenchError, match="differ in their data"):
        wb.Analysis(run, other)
