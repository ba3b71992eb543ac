"""Comparisons: what is averaged, the zero-shot set, significance, and warnings in every table."""

import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.support.builders import (
    HORSE,
    MAN,
    ON,
    RIDING,
    VOCABULARY,
    WEARING,
    build_predictions,
    build_scene,
    generate_dataset,
)
from workbench.metrics.provenance import Provenance
from workbench.retrieval.ranking import Ranks
from workbench.runs.grid.grid import GridResults
from workbench.runs.grid.jobs import GridCell
from workbench.views import paper_claims, paper_rows, paper_tables, retrieval, summaries

TARGETS = wb.SceneGraphs.concat(
    [build_scene([(0, 1, (ON, RIDING)[index % 2])], id=str(index)) for index in range(200)]
)
WARNING = "20 <b>images</b> of $x_1$ are missing."
T_QUANTILES = {1: 12.706, 2: 4.303}  # of Student's distribution at 0.975, by degrees of freedom


def build_scores(hit_count, seed=0, *, effect="none", seen=(), warnings=(), **settings):
    """Return scores with a hit on the first `hit_count` of 200 one-relation images."""
    predicates = np.where(np.arange(len(TARGETS)) < hit_count, TARGETS.relations[:, 2], WEARING)
    predicate_scores = np.eye(4, dtype=np.float32)[predicates]
    settings = {"epochs": 1, "loss": "ce"} | settings
    evaluator = wb.Evaluator(
        VOCABULARY,
        "predcls",
        wb.ZeroShot(np.reshape([(MAN, HORSE, predicate) for predicate in seen], (-1, 3))),
        warnings=warnings,
        provenance=Provenance(f"{settings} {seed}", settings, {"effect": effect}),
        model="motifs",
        method=wb.Decision(effect).format_name("CSL" * (settings["loss"] == "csl")),
        seed=seed,
        frontier=None,
    )
    evaluator.update(
        TARGETS, wb.Predictions(TARGETS, TARGETS.relations[:, :2], predicate_scores, None)
    )
    return evaluator.compute()


def build_seeds(*hit_counts, **options):
    return [build_scores(count, seed, **options) for seed, count in enumerate(hit_counts)]


def build_grid(baseline, tde):
    scores = {
        GridCell("predcls", "motifs", "baseline"): baseline,
        GridCell("predcls", "motifs", "TDE"): tde,
    }
    return GridResults("data", scores, {}, "", "")


def test_only_seeds_of_equal_settings_are_averaged():
    results = [*build_seeds(100, 120), build_scores(160, 2, epochs=6)]
    table = wb.compare(results)
    assert table["R@100"].to_dict() == {"baseline (epochs=1)": 55, "baseline (epochs=6)": 80}
    assert "mean of 2 seeds for baseline (epochs=1)" in table.attrs["caption"]
    frame = wb.Comparison({"a": results}).table.frame
    assert frame["R@100"].to_dict() == {"a (epochs=1)": "55.0 ± 7.1", "a (epochs=6)": "80.0"}
    with pytest.raises(wb.WorkbenchError, match=r"scores must .* \(epochs=1\), \(epochs=6\)"):
        wb.paired_gain(results, results[0])


def test_results_csv_labels_runs_by_the_setting_that_differs(tmp_path):
    wb.save_results([build_scores(100), build_scores(160, epochs=6)], tmp_path / "results.csv")
    rows = pd.read_csv(tmp_path / "results.csv").query("metric == 'R@100'")
    assert [*rows["method"]] == ["baseline (epochs=1)", "baseline (epochs=6)"]


def test_a_repeated_run_is_one_seed():
    first, second = build_seeds(100, 120)
    assert wb.compare([first, second, build_scores(100)])["R@100"].tolist() == [55]
    assert wb.Comparison({"a": [first, first]}).table.frame.loc["a", "R@100"] == "50.0"
    assert wb.paired_gain([second, second], [first, first]).is_significant is None
    assert [*wb.compare([first, build_scores(110)]).index] == ["baseline", "baseline (2)"]


def test_decisions_may_differ_between_seeds_only_if_tuned():
    results = [build_scores(100), build_scores(120, 1, effect="tde")]
    assert [*wb.Comparison({"a": results}).results] == ["a (effect=none)", "a (effect=tde)"]
    tuned = [
        replace(scores, provenance=replace(scores.provenance, is_tuned=True)) for scores in results
    ]
    assert [*wb.Comparison({"a": tuned}).results] == ["a"]


def test_the_caption_states_a_setting_that_no_row_name_shows():
    table = wb.compare([build_scores(100), build_scores(120, loss="csl", epochs=6)])
    assert "epochs (1 in “baseline”; 6 in “CSL”)" in table.attrs["caption"]


def test_files_are_averaged_only_when_listed_as_seeds(tmp_path):
    data = wb.Dataset(
        "data", VOCABULARY, {"test": build_scene([(0, 1, ON)]), "train": build_scene([], id="b")}
    )
    results = []
    for predicate in ON, RIDING:
        path = tmp_path / str(predicate) / "predictions.json"
        predictions = build_predictions(data.split("test"), [(0, 1, predicate, 0.9)])
        image = {"id": "a", "pairs": predictions.pairs, "labels": predictions.objects.labels}
        image |= {"boxes": predictions.objects.boxes}
        wb.save_predictions(
            [image | {"predicate_scores": predictions.predicate_scores}], path, data, "predcls"
        )
        results.append(wb.evaluate_predictions(path, data))
    assert wb.compare(results)["R@100"].tolist() == [100, 0]
    assert wb.Comparison({"a": results}).table.frame.loc["a", "R@100"] == "50.0 ± 70.7"
    assert wb.paired_gain(*results, "R@100") == (100, -math.inf, math.inf)


def test_every_table_uses_the_triplets_that_no_model_has_seen(tmp_path):
    # Only image 0, whose predicate is ON, is a hit.
    baseline, tde = build_scores(1), build_scores(1, effect="tde", seen=[RIDING])
    assert (baseline["zR@100"], tde["zR@100"]) == (0.5, 1)
    sentence = "over the 100 true relations whose triplets no compared model was trained on"
    table = wb.compare([baseline, tde])
    assert table["zR@100"].tolist() == [1, 1]
    assert sentence in table.attrs["caption"]
    assert sentence in repr(table)
    assert sentence in summaries.results_table([baseline, tde])
    comparison = wb.Comparison({"a": baseline, "b": tde}).table
    assert comparison.frame["zR@100"].tolist() == ["1.0", "1.0"]
    assert sentence in comparison.render_latex()
    grid = build_grid([baseline], [tde])
    paper_table = paper_tables.tang_tables(grid)[1]
    assert paper_table.frame.loc[("MOTIFS SUM", "baseline")].iloc[0] == "1.0 / 1.0"
    assert sentence in paper_table.render_markdown()
    assert sentence in paper_claims.claims_table(grid).render_markdown()
    paper_rows.save_rows(grid, tmp_path / "rows.csv")
    assert [*pd.read_csv(tmp_path / "rows.csv").query("metric == 'zR@100'")["value"]] == [1, 1]
    with pytest.raises(wb.WorkbenchError, match=r"one zero-shot set.* 100, 200 relations"):
        wb.paired_gain(tde, baseline, "zR@100")


def test_a_gain_within_the_variation_between_seeds_is_not_significant():
    gain = wb.paired_gain(build_seeds(120, 160, loss="csl"), build_seeds(100, 140), "R@100")
    # Each side has a variance of 200, so the standard error is sqrt(200), on 2 degrees of freedom.
    margin = T_QUANTILES[2] * math.sqrt(200)
    assert gain == pytest.approx((10, 10 - margin, 10 + margin), abs=0.2)
    assert gain.is_significant is False


def test_interval_of_identical_seeds_is_the_image_sampling_error():
    rows = {"a": build_seeds(100, 100), "b": build_seeds(140, 140, loss="csl")}
    gain, margin = wb.paired_gain(rows["b"], rows["a"], "R@100"), 196 * math.sqrt(0.2 * 0.8 / 200)
    assert gain == pytest.approx((20, 20 - margin, 20 + margin), abs=0.7)
    assert wb.Comparison(rows).table.frame.loc["b", "F@100 gain"].endswith("] *")


def test_decisions_of_the_same_models_are_paired_by_seed():
    baseline, tde = build_seeds(40, 140), build_seeds(80, 184, effect="tde")
    gain = wb.paired_gain(tde[::-1], baseline, "R@100")
    # The gains are 20 and 22: a standard error of 1, on 1 degree of freedom.
    image_margin = 196 * math.sqrt((0.42 / 4 - 0.21**2) / 200)
    assert gain.high - 21 == pytest.approx(math.hypot(T_QUANTILES[1], image_margin), abs=0.2)
    assert gain.is_significant


@pytest.mark.parametrize(("seed_count", "verdict"), [(1, "untested"), (2, "holds")])
def test_claim_requires_two_seeds_per_method(seed_count, verdict):
    grid = build_grid(build_seeds(100, 100), build_seeds(*[180] * seed_count, effect="tde"))
    assert paper_claims.claims_table(grid).frame["Verdict"].iloc[0] == verdict


@pytest.mark.parametrize(
    ("hit_counts", "verdict"),
    [([90], "no verdict"), ([60, 100], "no clear change"), ([90, 90], "a gain")],
)
def test_a_retrieval_gain_needs_to_exceed_the_variation_between_seeds(hit_counts, verdict):
    results = [
        Ranks(
            np.where(np.arange(100) < count, 1, 99),
            {"model": "motifs", "method": method, "images": 100},
        )
        for method, counts in (("baseline", [40, 40]), ("TDE", hit_counts))
        for count in counts
    ]
    [note] = retrieval._describe_gains(retrieval._group_rows(results))
    assert verdict in note


def test_every_table_footer_has_the_warnings_as_text(tmp_path):
    baseline, tde = build_scores(100), build_scores(120, effect="tde", warnings=[WARNING])
    grid = build_grid([baseline], [tde])
    comparison = wb.Comparison({"a": baseline, "b": tde})
    assert comparison.table.notes[-1] == f"Warning for “b”: {WARNING}"
    for table in (
        comparison.table,
        comparison.figure,
        paper_tables.tang_tables(grid)[0],
        paper_claims.claims_table(grid),
        paper_claims.tuned_table(grid),
    ):
        assert "20 &lt;b&gt;images&lt;/b&gt; of <span>$</span>x_1" in table._repr_html_()
        assert r"20 \<b\>images\</b\> of \$x\_1\$" in table.render_markdown()
        assert r"20 \textless{}b\textgreater{}images" in table.render_latex()
    frame = wb.compare([baseline, tde])
    assert WARNING in frame.attrs["caption"]
    assert WARNING in str(frame.round(1))
    for result in tde, tde.per_predicate(), tde.confusion():
        assert WARNING in repr(result)
    for page in frame._repr_html_(), summaries.results_table([baseline, tde]):
        assert "20 &lt;b&gt;images" in page.partition("</table>")[2]
    wb.save_results([baseline, tde], tmp_path / "results.csv")
    paper_rows.save_rows(grid, tmp_path / "rows.csv")
    for name in "results.csv", "rows.csv":
        rows = pd.read_csv(tmp_path / name, keep_default_na=False)
        assert {*zip(rows["method"], rows["warnings"], strict=True)} == {
            ("baseline", ""),
            ("TDE", WARNING),
        }


def test_serialized_scores_keep_warnings_and_provenance(tmp_path):
    scores = build_scores(120, warnings=[WARNING])
    np.savez(tmp_path / "scores.npz", **scores.to_arrays())
    with np.load(tmp_path / "scores.npz") as arrays:
        restored = wb.Scores.from_arrays(arrays)
    assert (restored.to_dict(), restored.provenance) == (scores.to_dict(), scores.provenance)


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """Return a directory with `data`, and the runs short0, short1, long0 and long1."""
    directory = tmp_path_factory.mktemp("runs")
    names = wb.Vocabulary.from_names(list("abcdef"), list("pqrst"))
    data = wb.save_dataset(generate_dataset(vocabulary=names), directory / "data")
    settings = {"features": "layout", "word_vectors": None, "hidden_width": 8, "pair_width": 8}
    for name, epochs in ("short", 1), ("long", 2):
        for seed in 0, 1:
            wb.train(data, directory / f"{name}{seed}", epochs=epochs, seed=seed, **settings)
    return directory


def test_trained_runs_are_grouped_by_their_settings(run_directory, tmp_path):
    copy = shutil.copytree(run_directory / "short0", tmp_path / "copy")
    paths = run_directory / "short0", copy, run_directory / "long1"
    table = wb.compare(wb.Run(path, run_directory / "data").evaluate() for path in paths)
    assert [*table.index] == ["baseline (epochs=1)", "baseline (epochs=2)"]
    assert "seeds" not in table.attrs["caption"]


def test_compare_gives_no_verdict_between_two_seeds_of_one_method(cli, run_directory):
    sources = run_directory / "short0", run_directory / "short1"
    text = cli("compare", *sources)
    assert "variance over seeds is unmeasured" in text
    assert "[" not in text
    gain = json.loads(cli("compare", *sources, "--json"))["short1"]["gain"]["F@100"]
    assert (gain["low"], gain["high"], gain["significant"]) == (None, None, None)


def test_compare_averages_the_seeds_of_each_method(cli, run_directory, tmp_path):
    names = "short0", "long0", "short1", "long1"
    sources = [run_directory / name for name in names]
    rows = json.loads(cli("compare", *sources, "--json", out=tmp_path))
    short0, long0, short1, long1 = (rows[name]["F@100"] for name in names)
    summary = rows["long1"]["over_seeds"]
    assert (summary["row"], summary["seeds"]) == ("long0 & long1", 2)
    gain = summary["gain"]["F@100"]
    assert gain["value"] == pytest.approx((long0 + long1 - short0 - short1) / 2, abs=1e-3)
    assert gain["significant"] == (not gain["low"] <= 0 <= gain["high"])
    assert "epochs (1 in “short0" in (tmp_path / "comparison.md").read_text()


def test_compare_gives_a_run_and_its_file_one_zero_shot_set(cli, run_directory, tmp_path):
    run, data, path = run_directory / "short0", run_directory / "data", tmp_path / "file.json"
    cli("predict", data=data, checkpoint=run, out=path)
    separate_scores = wb.Run(run).evaluate(), wb.evaluate_predictions(path, data)
    assert separate_scores[0].zero_shot_count != separate_scores[1].zero_shot_count
    expected = (
        separate_scores[0].relations["zero_shot"] & separate_scores[1].relations["zero_shot"]
    ).sum()
    first, second = json.loads(cli("compare", run, path, "--json")).values()
    assert first["zero_shot_relations"] == second["zero_shot_relations"] == expected
    assert first["zR@20"] == second["zR@20"]


def test_names_in_view_tables_are_not_typeset_as_tex(run_directory):
    analysis = wb.Analysis(wb.Run(run_directory / "short0"))
    scene = analysis.scene()
    for view in scene, scene.graph(), analysis.causal(), analysis.what_if(), analysis.dashboard():
        assert "mathjax_ignore" in view.table()._repr_html_()


def test_a_grid_tests_tuned_gains_against_its_seeds(run_directory, tmp_path):
    settings = {"features": "layout", "word_vectors": None, "hidden_width": 8, "epochs": 1}
    study = wb.Study(run_directory / "data", out=tmp_path, seeds=2, settings=settings)
    results = wb.Grid(study, "predcls", "motifs", "sum", "baseline,TDE").run(workers=1)
    notes = " ".join(paper_claims.tuned_table(results).notes)
    assert "covers the variance over seeds" in notes
    assert "unmeasured" not in notes


def test_analysis_compares_the_first_run_with_the_second(run_directory):
    first, second = (wb.Run(run_directory / name) for name in ("short0", "long1"))
    expected = [run.evaluate()["eCE"] for run in (first, second)]
    assert expected[0] != pytest.approx(expected[1])
    for analysis in (
        wb.Analysis(first, second, effect="none"),
        wb.explore(first, second, effect="none", live=False).analysis,
    ):
        table = analysis.dashboard().table()
        assert table.loc["eCE"].tolist() == pytest.approx(expected, abs=1e-3)
        assert "epochs (1 in “baseline”" in repr(table)
