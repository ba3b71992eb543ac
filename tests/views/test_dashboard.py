from dataclasses import replace

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import pytest

import workbench as wb
from workbench.metrics.score_tables import build_confusion_table
from workbench.views import charts


def validate_figures(view):
    """Run plotly's validation, which the views skip for speed."""
    return [
        go.Figure(part.to_dict()) for part in view.render_static() if isinstance(part, go.Figure)
    ]


@pytest.mark.parametrize(
    "settings", [{}, {"fusion": "gate"}, {"loss": "csl"}, {"model": "freq"}], ids=str
)
def test_the_dashboard_equals_evaluate(tiny_run, settings, monkeypatch):
    run = tiny_run(**settings | {"seed": 7})
    monkeypatch.setattr(run.model.source, "images_per_pass", 7)
    analysis = wb.Analysis(run, top=20)
    assert len([*analysis.source.stored_evidence]) == 3  # batches
    decisions = [wb.Decision(effect, nrf) for effect in run.effects for nrf in (None, 0.8, 0.33, 0)]
    for decision, expected in zip(decisions, run.compare(decisions), strict=True):
        dashboard = analysis.choose(effect=decision.effect, nrf=decision.nrf).dashboard()
        actual, tables = dashboard.table()[dashboard.name], dashboard.tables()
        assert actual.to_dict() == pytest.approx({name: expected[name] for name in actual.index})
        assert tables["confusion"].equals(build_confusion_table(expected))
        recalls = expected.per_predicate(20)["recall"]
        assert tables["recall"][dashboard.name].to_dict() == pytest.approx(recalls.to_dict())
        point = tables["threshold"].loc[1 if decision.nrf is None else decision.nrf]
        assert point.to_dict() == pytest.approx({name: expected[name] for name in point.index})


@pytest.mark.parametrize("settings", [{}, {"loss": "csl"}, {"model": "freq"}], ids=str)
def test_adjusted_ranks_and_threshold_curve_equal_evaluate(tiny_run, settings):
    run = tiny_run(**settings)
    source = wb.Analysis(run).source
    for fields in {"tau": 0.33}, {"tau": 4, "knee": 2}, {"tau": 1, "foreground": 0.5}:
        decisions = [wb.Decision(run.effects[-1], nrf, **fields) for nrf in (None, 0.9, 0.5)]
        curve = source.get_threshold_curve(decisions[0])
        for decision, expected in zip(decisions, run.compare(decisions), strict=True):
            actual = source.get_scores(decision)
            for column in "R", "said":
                assert np.array_equal(actual.relations[column], expected.relations[column])
            assert actual.bins == pytest.approx(expected.bins, rel=1e-5)
            point = curve[decision.nrf or 1]
            assert point == pytest.approx({name: expected[name] for name in point})


@pytest.mark.parametrize("protocol", ["release", "oi"])
def test_all_metrics_equal_evaluate(tiny_run, protocol):
    run = tiny_run()
    dashboard = wb.Analysis(run, nrf=0.9).dashboard()
    expected = run.evaluate(wb.Decision("tde", 0.9), protocol=protocol)
    view = dashboard.evaluate(protocol)
    assert view.table()[dashboard.name].to_dict() == pytest.approx(expected.metrics, nan_ok=True)
    precisions = expected.per_predicate()["average_precision"].to_numpy()
    actual = view.predicate_table()["average_precision", dashboard.name].to_numpy()
    assert actual == pytest.approx(precisions, nan_ok=True)
    if protocol == "release":
        recalls = dashboard.recall_table()[dashboard.name].to_dict()
        assert recalls == pytest.approx({name: expected[name] for name in recalls}, nan_ok=True)
        assert "tail_mR@10" in dashboard.render_headline()


def test_each_side_is_scored_under_its_own_run_and_decision(tiny_run):
    first, second, decision = tiny_run(), tiny_run(loss="csl"), wb.Decision("tde", tau=0.2)
    expected = [first.evaluate(decision)["F1"], second.evaluate(wb.Decision(nrf=0.5))["F1"]]
    analysis = wb.Analysis(first, second, baseline=decision, effect="none", nrf=0.5)
    chosen = wb.Analysis(second, first, effect="none", nrf=0.5).choose(
        run=second, baseline_run=first, baseline=decision
    )
    for table in analysis.dashboard().table(), chosen.dashboard().table():
        assert list(table) == ["TDE+LA(0.2) (motifs, ce)", "CSL+NRF (motifs, csl)"]
        assert table.loc["F1"].tolist() == pytest.approx(expected)
    assert list(wb.Analysis(first, baseline=wb.Decision("tde")).dashboard().sides) == [
        "baseline",
        "TDE",
    ]


def test_image_filters_agree_with_the_scenes(tiny_run):
    analysis = wb.Analysis(tiny_run(), nrf=0.8, top=8)
    dashboard = analysis.dashboard()
    table = pd.concat(
        analysis.choose(image=image).scene().table().assign(image=image)
        for image in analysis.images.ids
    )
    is_found = table["debiased"] == "found"
    has_hat = table["subject"].str.match(r"hat \d") | table["object"].str.match(r"hat \d")
    for conditions, mask in [
        ({"class_name": "hat"}, has_hat),
        ({"zero_shot": True}, table["zero_shot"]),
        (
            {"zero_shot": False, "predicate": "on"},
            ~table["zero_shot"] & table["predicate"].eq("on"),
        ),
        ({"outcome": "missed", "class_name": "hat"}, ~is_found & has_hat),
        ({"outcome": "wrong predicate"}, table["debiased"] == "wrong predicate"),
        ({"outcome": "lost"}, ~is_found & table["baseline"].eq("found")),
    ]:
        expected = table[mask]["image"].value_counts().to_dict()
        assert dashboard.images(**conditions)["relations"].to_dict() == expected != {}


def test_predcls_ranking_uses_model_label_scores(tiny_run, monkeypatch):
    run, decision = tiny_run(), wb.Decision("tde", tau=0.5)
    source, batches = wb.Analysis(run).source, []
    for targets, evidence in source.stored_evidence:
        label_scores = np.linspace(0.1, 1, len(targets.boxes), dtype=np.float32)
        batches.append(
            (targets, replace(evidence, objects=replace(evidence.objects, scores=label_scores)))
        )
    monkeypatch.setattr(type(source.stored_evidence), "__iter__", lambda _: iter(batches))
    evaluator = run.create_evaluator()
    for targets, evidence in batches:
        evaluator.update(targets, decision(evidence))
    actual, expected = source.get_scores(decision), evaluator.compute()
    assert np.array_equal(actual.relations["R"], expected.relations["R"])
    assert actual.bins == pytest.approx(expected.bins)


def test_first_run_is_baseline_for_selected_run(tiny_run):
    first, second = tiny_run(), tiny_run(loss="csl")
    analysis = wb.Analysis(first, second).choose(run=second, effect="none", nrf=0.5)
    assert analysis.dashboard().table().loc["F1"].to_dict() == pytest.approx(
        {
            "baseline": first.evaluate()["F1"],
            "CSL+NRF (motifs, csl)": second.evaluate(wb.Decision(nrf=0.5))["F1"],
        }
    )


def test_losses_and_image_lists_agree_with_the_scenes(tiny_run):
    analysis = wb.Analysis(tiny_run(), nrf=0.8, top=8)
    dashboard, lost_relations = analysis.dashboard(), []
    images = dashboard.images()
    for image, counts in images.iterrows():
        table = analysis.choose(image=image).scene().table()
        before, after = table["baseline"] == "found", table["debiased"] == "found"
        assert counts[["gained", "lost"]].tolist() == [sum(after & ~before), sum(before & ~after)]
        rows = table[before & ~after][["predicate", "debiased_said", "debiased"]]
        lost_relations += [(*row, image) for row in rows.to_numpy()]
    assert (images["gained"] + images["lost"]).is_monotonic_decreasing
    assert dashboard.losses["relations"].sum() == len(lost_relations) > 0
    for true, predictions, reason, count in dashboard.losses.to_numpy():
        image_ids = [row[3] for row in lost_relations if row[:3] == (true, predictions, reason)]
        assert len(image_ids) == count
        assert {*dashboard.images(true, predictions, reason).index} == {*image_ids}


def test_confusion_cell_counts_match_image_list(tiny_run):
    dashboard = wb.Analysis(tiny_run(), nrf=0.8).dashboard()
    for (true, predictions), count in dashboard.tables()["confusion"].stack().items():
        assert dashboard.images(true, predictions)["relations"].sum() == count


def test_empty_charts_show_notice(tiny_run):
    analysis = wb.Analysis(tiny_run(), nrf=0)
    figures = analysis.dashboard().figures()
    assert figures["histogram"].layout.annotations[0].text == charts.NO_PREDICTIONS_MESSAGE
    unchanged_figure = analysis.choose(effect="none", nrf=None).dashboard().figures()["losses"]
    assert unchanged_figure.layout.annotations[0].text == "None of the baseline's hits is lost."
    assert len(validate_figures(analysis.dashboard())) == 6


def test_sampled_scores_warn_and_unstored_images_are_recomputed(tiny_run):
    run = tiny_run()
    complete = wb.Analysis(run)
    expected = {
        image: complete.choose(image=image).scene().graph().edges for image in complete.images.ids
    }
    sample = wb.Analysis(run, budget=200_000)
    assert "seeded sample" in sample.dashboard().render_headline()
    assert "seeded sample" not in complete.dashboard().render_headline()
    outside = next(image for image in expected if image not in sample.source.stored_evidence)
    edges = sample.choose(image=outside).scene().graph().edges
    assert np.allclose(edges["score"], expected[outside]["score"], atol=1e-5)


def test_runs_with_different_samples_are_scored_on_common_images(tiny_run, monkeypatch):
    first, second = tiny_run(seed=8), tiny_run(loss="csl")
    monkeypatch.setattr(first.model.source, "images_per_pass", 2)  # some batches share none
    stored = second.evidence("test", 200_000)
    monkeypatch.setattr(second, "evidence", lambda *_: stored)
    dashboard = wb.Analysis(first, second).choose(run=1).dashboard()
    evaluator = first.create_evaluator()
    evaluator.update(stored.targets, wb.Predictions.concat([*first.predict(stored.targets)]))
    assert dashboard.baseline.about["images"] == len(stored.targets) < len(first.split())
    assert dashboard.baseline["R@20"] == pytest.approx(evaluator.compute()["R@20"])


def test_chart_supports_update_layout(tiny_run):
    figure = charts.score_histogram(tiny_run().evaluate()).update_layout(xaxis_title="mine")
    assert figure.to_dict()["layout"]["xaxis"]["title"]["text"] == "mine"
