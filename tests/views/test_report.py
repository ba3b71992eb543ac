"""The report's summary and definitions."""

import re

import nbformat
import pandas as pd
import pytest
from scipy.stats import ttest_ind

import workbench as wb
from workbench.common.component_names import BUILTIN_NAMES
from workbench.metrics.results import DEFAULT_METRICS
from workbench.runs.grid.methods import METHODS
from workbench.views import glossary
from workbench.views.findings import describe_differences
from workbench.views.report import render_report
from workbench.views.report_summary import SUMMARY_METRICS, render_summary


def build_rows(values_by_method, metric="mR@100", **labels):
    shared = {"dataset": "mine", "task": "predcls", "split": "test", "protocol": "release"}
    shared |= {"images": "9", "model": "motifs", "metric": metric} | labels
    return pd.DataFrame(
        shared | {"method": method, "seed": str(seed), "value": str(value)}
        for method, values in values_by_method.items()
        for seed, value in enumerate(values)
    )


def strip_tags(fragment):
    return re.sub("<.*?>", "", fragment)


def test_the_summary_names_the_winner_its_lead_and_the_verdict():
    values = {"baseline": [10, 11, 12], "TDE": [28, 30, 32], "CSL": [25, 29, 33]}
    lead, gain = (
        "[{:+.1f}, {:+.1f}]".format(
            *ttest_ind(values["TDE"], values[name], equal_var=False).confidence_interval()
        )
        for name in ("CSL", "baseline")
    )
    assert (
        "mR@100: TDE is best, at 30.0 ± 2.0. "
        f"Against the next best (CSL): +1.0 {lead}, not clearly beyond the variation between "
        "seeds. "
        f"Against its baseline: +19.0 {gain}, beyond the variation between seeds."
    ) in strip_tags(render_summary(build_rows(values)))


@pytest.mark.parametrize(
    ("values", "metric", "expected"),
    [
        (
            {"baseline": [9], "TDE": [5]},
            "R@100",
            "baseline is best, at 9.0. Against the next best (TDE): +4.0, untested",
        ),
        (
            {"baseline": [9], "BCE": [5]},
            "eCE",
            "BCE is best, at 5.0. Against the next best (baseline): -4.0",
        ),
        ({"baseline": [1], "TDE": [5], "NDE": [5]}, "F1", "F1: TDE = NDE is best"),
        ({"baseline": [0], "TDE": [0]}, "zR@100", "every method has 0.0"),
        (
            {"ground truth": [99], "TDE": [5], "<i>": [1]},
            "F1",
            "TDE is best, at 5.0. Against the next best (&lt;i&gt;",
        ),
    ],
)
def test_the_summary_follows_the_numbers(values, metric, expected):
    assert expected in strip_tags(render_summary(build_rows(values, metric)))


@pytest.mark.parametrize("label", ["dataset", "task", "split", "protocol", "images"])
def test_rows_of_other_conditions_are_not_compared(label):
    rows = pd.concat([build_rows({"baseline": [1]}), build_rows({"TDE": [2]}, **{label: "other"})])
    assert render_summary(rows) == ""


def test_a_finding_does_not_count_another_split_as_a_seed(tiny_run):
    decisions = [wb.Decision(), wb.Decision("tde")]
    baseline, tde = results = tiny_run().compare(decisions)
    results = [*results, *tiny_run().compare(decisions, "val")]
    finding = describe_differences(results, {"baseline": baseline, "TDE": tde}, ["R@20"])
    assert f"R@20 {tde['R@20'] - baseline['R@20']:+.1f}, untested, with one seed" in finding


def test_a_term_is_defined_once_below_its_first_use():
    cells = map(nbformat.v4.new_markdown_cell, ["# First\nTDE, mR@20", "X2Y-Tr", "X2Y and CSL+NRF"])
    notebook = nbformat.v4.new_notebook(cells=list(cells))
    page = render_report("Title", [notebook], rows=build_rows({"baseline": [1], "TDE": [2]}))
    page = re.sub("<script>.*</script>", "", page, flags=re.DOTALL)
    assert page.index('id="summary"') < page.index('id="part-0"')
    blocks = [
        re.findall("<div><b>(.*?)</b>", part) for part in page.split('class="definitions"')[1:]
    ]
    assert {"PredCls", "mR@K", "MOTIFS", "baseline", "TDE"} <= set(blocks[0])
    assert blocks[1:] == [["X2Y-Tr"], ["X2Y", "BCE", "CSL", "NRF"]]


def test_every_built_in_name_has_a_definition():
    names = [*METHODS, *BUILTIN_NAMES["model"], *DEFAULT_METRICS, *SUMMARY_METRICS]
    assert [name for name in names if not glossary.find_terms(name)] == []
