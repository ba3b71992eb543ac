"""The shipped notebooks, for every model and for the training methods that rename their rows."""

import re
import subprocess
import sys

import pandas as pd
import pytest

from tests.support.notebooks import execute_notebook
from tests.support.paths import PARITY_DIRECTORY
from tests.support.settings import SMALL_DETECTOR_SETTINGS, TINY_SETTINGS
from workbench.app.notebooks import find_notebook, list_shipped_notebooks
from workbench.common import registry
from workbench.common.component_names import BUILTIN_NAMES
from workbench.data import load
from workbench.data.synthetic.demo import generate_demo
from workbench.views.report import render_report

QUICK_SETTINGS = TINY_SETTINGS | {"epochs": 1, "backbone": "pixels", "word_vectors": None}
QUICK_NOTEBOOKS = ("training", "effects", "csl-nrf")
# The settings, and the words with which each of QUICK_NOTEBOOKS must explain them.
QUICK_CASES = {
    "imp": ({"model": "imp"}, ["no causal graph"] * 3),
    "freq": ({"model": "freq"}, ["counted", "no causal graph", "counted"]),
    "resample": ({"resample": True}, ["Resample is the reference"] * 3),
}
VARIANTS = {
    **{model: {"model": model} for model in BUILTIN_NAMES["model"]},
    **{f"fusion-{fusion}": {"fusion": fusion} for fusion in ("gate", "none")},
    "resample": {"resample": True},
    "x_only": {"x_only": True},
    "balanced": {"preset": "balanced"},
}


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("study")


@pytest.fixture(autouse=True)
def _use_a_small_demo(monkeypatch, small_demo):
    monkeypatch.setattr(load, "generate_demo", lambda: small_demo)
    monkeypatch.setattr(registry, "_user_components", {})
    monkeypatch.setattr("workbench.views.base.is_batch_job", lambda: True)


def render_outputs(notebook):
    return "".join(
        output.data.get("text/html", "")
        for cell in notebook.cells
        for output in cell.get("outputs", [])
    )


@pytest.mark.parametrize("case", QUICK_CASES)
def test_a_notebook_says_which_part_does_not_apply(case, output_directory):
    settings, explanations = QUICK_CASES[case]
    settings = QUICK_SETTINGS | {"features": "layout"} | settings
    for name, explanation in zip(QUICK_NOTEBOOKS, explanations, strict=True):
        notebook = execute_notebook(find_notebook(name), out=output_directory, settings=settings)
        (notice,) = re.findall("<aside>.*?</aside>", render_outputs(notebook))
        assert explanation in notice
        assert "does not apply" in notice


def test_every_score_in_a_table_is_in_the_results_files(tmp_path):
    settings = QUICK_SETTINGS | {"features": "layout"}
    notebooks = [
        execute_notebook(find_notebook(name), out=tmp_path, settings=settings)
        for name in QUICK_NOTEBOOKS
    ]
    rows = pd.concat(map(pd.read_csv, tmp_path.glob("results/*.csv")))
    expected = {
        (method, metric.removeprefix("true/"), f"{value:.1f}")
        for method, metric, value in rows[["method", "metric", "value"]].to_numpy()
    }
    page = render_report("Title", notebooks).rpartition("<h1>Training")[2]
    shown = set()
    for table in re.findall("<table.*?</table>", page, re.DOTALL):
        header, *body = (
            [re.sub("<.*?>", "", cell) for cell in re.findall("<t[hd] .*?</t[hd]>", row)]
            for row in table.split("</tr>")[:-1]
        )
        for row in body if "method" in header else ():
            method_index = header.index("method")
            cells = list(zip(header, row, strict=True))[method_index + 1 :]
            shown |= {(row[method_index], *cell) for cell in cells if cell[1] != "-"}
    assert len(shown) > 100
    assert shown <= expected
    assert "<aside>" not in page
    assert "plain model" not in page


def test_two_notebooks_share_a_run_and_its_feature_cache(tmp_path):
    code = (
        "import sys; from tests.support.notebooks import execute_notebook; "
        f"execute_notebook(sys.argv[1], data={str(PARITY_DIRECTORY / 'vg')!r}, "
        f"out={str(tmp_path)!r}, settings={QUICK_SETTINGS})"
    )
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", code, find_notebook(name)], cwd=PARITY_DIRECTORY.parents[1]
        )
        for name in ("effects", "csl-nrf")
    ]
    assert [process.wait() for process in processes] == [0, 0]
    assert len(list(tmp_path.glob("runs/predcls-motifs-sum-ce-*"))) == 1
    first, second = (
        pd.read_csv(tmp_path / "results" / f"{name}.csv").query("method == 'TDE'")["value"].tolist()
        for name in ("effects", "csl-nrf")
    )
    assert first == second != []


@pytest.mark.quality
@pytest.mark.parametrize("name", list_shipped_notebooks())
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_notebook_runs_for_every_model(variant, name, output_directory, monkeypatch):
    monkeypatch.setattr(load, "generate_demo", lambda: generate_demo(train_count=30, test_count=6))
    settings = VARIANTS[variant]
    parameters = {"out": output_directory, "settings": QUICK_SETTINGS | settings}
    if name == "tables":  # it varies these settings itself
        if "model" not in settings:
            pytest.skip("the tables cover this variant in the rows of MOTIFS")
        parameters |= {
            "settings": QUICK_SETTINGS,
            "models": variant,
            "tasks": "predcls",
            "workers": 1,
        }
    if name == "detector":
        parameters["detector_settings"] = SMALL_DETECTOR_SETTINGS
    notebook = execute_notebook(find_notebook(name), **parameters)
    assert any(cell.get("outputs") for cell in notebook.cells)
    assert not (output_directory / "failures.txt").exists()
