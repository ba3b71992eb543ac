"""Tables for papers: their best values, and their compilation with pdflatex."""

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
from tests.support.latex import compile_fragments
from tests.support.pdf_files import read_pdf_text
from workbench.runs.grid import grid
from workbench.runs.grid.costs import ModelCost
from workbench.runs.grid.jobs import GridCell
from workbench.views import paper_claims, paper_figures, paper_rows, paper_tables, summaries
from workbench.views.markup import split_emphasis
from workbench.views.tables.ranking import mark_best_values
from workbench.views.tables.table import Table

BASELINE, TDE = (GridCell("predcls", "motifs", method) for method in ("baseline", "TDE"))


@pytest.fixture(scope="module")
def results(tiny_run):
    """Two real cells, whose scores also fill every other untuned cell, for tables of full size."""
    baseline, tde = (
        [tiny_run(seed=seed).evaluate(wb.Decision(effect)) for seed in range(2)]
        for effect in ("none", "tde")
    )
    scores = {cell: tde for cell in grid.BUILT_IN_CELLS if not cell.is_tuned} | {BASELINE: baseline}
    reasons = {cell: "Left out." for cell in grid.BUILT_IN_CELLS if cell.is_tuned}
    costs = {BASELINE: ModelCost(1_234_567, 4.56, "CPU", 8)}
    return grid.GridResults("demo", scores, reasons, "Boxes.", "Settings.", costs=costs)


@pytest.mark.parametrize(
    ("cells", "sign", "expected"),
    [
        (["9.9 ± 20.0", "10.0 ± 0.1 (1)", "(2)", "-"], 1, [[], ["10.0"], [], []]),
        (["3.0", "1.0", "1.0"], -1, [[], ["1.0"], ["1.0"]]),
        (["1.0 / 5.0 / 2.0", "2.0 / 4.0 / 2.0"], 1, [["5.0"], ["2.0"]]),
        (["1.0", "(1)"], 1, [[], []]),
    ],
)
def test_the_best_mean_of_each_metric_is_bold(cells, sign, expected):
    marked = mark_best_values(cells, sign)
    assert marked == cells
    assert [[text for text, is_bold in split_emphasis(x) if is_bold] for x in marked] == expected


def test_each_format_shows_the_best_value_and_the_deviation():
    frame = pd.DataFrame({"eCE": ["2.0 ± 0.5", "1.0 ± 0.3", "0.0"]}, pd.Index([*"abc"], name="row"))
    table = Table("t", "Title", frame, ranked_columns={"eCE": -1}, unranked_rows=["c"])
    assert r"b & \textbf{1.0}{\scriptsize\,$\pm$\,0.3} \\" in table.render_latex()
    assert table.render_latex().count(r"\textbf") == 1
    assert "| b | **1.0** ± 0.3 |" in table.render_markdown()
    assert "<b>1.0</b> ± 0.3" in table._repr_html_()


def test_every_paper_table_compiles_and_fits_the_page(results, tmp_path):
    tables = [
        *paper_tables.tang_tables(results),
        *paper_tables.sarullo_tables(results),
        paper_tables.build_modern_table(results, costs=True),
        paper_claims.tuned_table(results),
        paper_figures.build_loss_figure(results),
        paper_figures.build_loss_figure(replace(results, scores={})),
        wb.Comparison({"a": results.scores[BASELINE], "b": results.scores[TDE]}).table,
        summaries.results_table(results.scores[TDE]).table,
    ]
    for number, table in enumerate(tables):
        replace(table, name=f"table-{number}").save(tmp_path)
    text = read_pdf_text(compile_fragments(sorted(tmp_path.glob("*.tex"))))
    first, second = (scores["mR@100"] for scores in results.scores[BASELINE])
    expected = f"{(first + second) / 2:.1f}±{abs(first - second) / 2**0.5:.1f}"
    assert expected in "".join(text.split())
    assert "Modern baselines" in text


def test_any_text_and_a_long_table_compile(tmp_path):
    names = ["[a] *b", r"\input{x} 5% $_ #1 ^~ <|>", "τ ≥ θ → “é” ★ −1", 'a--b "c"\n\nd', "x " * 90]
    frame = pd.DataFrame({names[0]: names * 30, "value": "1.0"})
    Table("a b", names[1], frame, names).save(tmp_path / "t.tex")
    text = read_pdf_text(compile_fragments([tmp_path / "t.tex"], "onecolumn"))
    assert text.count("[a] *b") > 30
    assert "(continued)" in text


def test_a_table_shows_any_metric_and_the_costs(results, tmp_path):
    metrics = "tail_mR@50,R@7,eCE"
    table = paper_tables.build_modern_table(results, metrics, costs=True)
    assert len(table.frame) == 3 + len(grid.MODERN_ROWS)
    row = table.frame.loc["MOTIFS SUM", "baseline"]
    mean = sum(scores.compute_recall(7) for scores in results.scores[BASELINE]) / 2
    assert row["PredCls R@7"].startswith(f"{mean:.1f} ± ")
    assert (row["PredCls parameters (M)"], row["PredCls ms"]) == ("1.23", "4.6")
    assert table.ranked_columns["PredCls eCE"] == -1
    with pytest.raises(wb.WorkbenchError, match="Unknown metric 'R100'"):
        paper_tables.build_metric_table(results, "R100")

    two_cells = replace(results, scores={cell: results.scores[cell] for cell in (BASELINE, TDE)})
    paper_rows.save_rows(two_cells, tmp_path / "rows.csv", metrics)
    rows = (
        pd.read_csv(tmp_path / "rows.csv").query("method == 'baseline'").groupby("metric")["value"]
    )
    assert rows.mean()[["R@7", "cost/latency_ms"]].tolist() == pytest.approx([mean, 4.56], abs=1e-3)


def test_figure_6_counts_the_hits_that_tde_loses():
    targets = build_scene([(0, 1, ON), (0, 2, ON), (2, 1, ON), (1, 2, WEARING), (1, 0, RIDING)])
    predictions = {
        BASELINE: [(0, 1, ON), (0, 2, ON), (2, 1, ON), (1, 2, WEARING), (1, 0, ON)],
        TDE: [(0, 1, RIDING), (0, 2, RIDING), (1, 2, WEARING), (1, 0, WEARING)],
    }
    scores = {}
    for cell, triplets in predictions.items():
        result = evaluate_images(
            (targets, build_predictions(targets, [(*x, 0.9) for x in triplets]))
        )
        scores[cell] = [replace(result, about=result.about | {"seed": 0})]
    table = paper_figures.build_loss_figure(grid.GridResults("mine", scores, {}, "", ""))
    assert table.list_rows()[1:] == [["on", "riding", "66.7"], ["on", "(none)", "33.3"]]
