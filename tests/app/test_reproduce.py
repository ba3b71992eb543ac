"""`workbench reproduce` on a small dataset, and the committed notebooks."""

import json
import os
import re
import tempfile

import nbformat
import pandas as pd
import psutil
import pytest
from plotly.offline import get_plotlyjs

import workbench as wb
from tests.support.paths import PARITY_DIRECTORY
from tests.support.settings import OFFLINE_OPTIONS, TINY_SETTINGS
from workbench.app.kernel import NotebookKernel
from workbench.app.notebooks import list_shipped_notebooks
from workbench.app.reproduce import (
    DEFAULT_NOTEBOOKS,
    _execute_notebook,
    merge_results,
    write_merged_results,
)
from workbench.views import summaries
from workbench.views.report import render_report


def write_notebook(path, source):
    cells = [nbformat.v4.new_code_cell(source)]
    metadata = {"language_info": {"name": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), path)
    return path


@pytest.mark.parametrize("path", list_shipped_notebooks().values(), ids=list_shipped_notebooks())
def test_a_notebook_is_parameterized_and_has_no_outputs(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    assert sum("parameters" in cell.metadata.get("tags", []) for cell in notebook.cells) == 1
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def test_reproduce_writes_notebooks_results_and_an_offline_report(cli, tmp_path):
    out = tmp_path / "a {report}"
    (out / "results").mkdir(parents=True)
    (out / "results" / "stale.csv").write_text("dataset,metric,value\nother,R@20,1\n")
    cli("reproduce", *OFFLINE_OPTIONS, data=PARITY_DIRECTORY / "vg", out=out, seeds=2)

    assert len([*out.glob("*.ipynb")]) == len(DEFAULT_NOTEBOOKS)
    results = pd.read_csv(out / "results.csv")
    assert set(results["dataset"]) == {"vg"}
    assert {"baseline", "TDE", "NIE", "NRF", "BCE", "CSL", "CSL+NRF"} <= set(results["method"])
    assert not results.duplicated(["model", "method", "seed", "metric"]).any()
    (run_directory,) = out.glob("runs/predcls-motifs-sum-ce-seed1-*")
    row = results.query("method == 'TDE' and seed == 1 and metric == 'mR@100'")
    assert row["value"].item() == pytest.approx(
        wb.Run(run_directory).evaluate(wb.Decision("tde"))["mR@100"]
    )

    page = (out / "report.html").read_text().replace(get_plotlyjs(), "")
    assert page.count("Plotly.newPlot") >= 10
    assert "<math" in page
    assert not re.search(r"""(src|href)=["']?https?:""", page)


def test_a_failing_notebook_is_kept_and_named(cli, tmp_path):
    notebook = write_notebook(tmp_path / "custom.ipynb", "1 / 0")
    out = tmp_path / "out"
    assert "ZeroDivisionError" in cli("reproduce", notebook, out=out, fails=True)
    assert (out / "custom.ipynb").exists()
    assert "overwritten" in cli("reproduce", notebook, out=tmp_path, fails=True)
    write_notebook(notebook, "import os; os._exit(9)")
    assert "died" in cli("reproduce", notebook, out=out, fails=True)
    assert "needs a value" in cli("reproduce", "tables", "-p", "models", fails=True)
    assert "data, training, effects" in cli("reproduce", "efects", fails=True)


def test_kernel_resets_its_namespace_and_stops_on_context_exit(tmp_path):
    source = "import os; print(os.getpid(), 'variable' in dir()); variable = 1"
    notebook = write_notebook(tmp_path / "custom.ipynb", source)
    with NotebookKernel() as kernel:
        executions = [
            _execute_notebook(notebook, tmp_path / "out.ipynb", {}, kernel) for _ in range(2)
        ]
    (output,) = {executed.cells[0].outputs[0].text for executed in executions}
    process_id, is_defined = output.split()
    assert is_defined == "False"
    assert not psutil.pid_exists(int(process_id))


def test_user_text_is_escaped_in_the_report(small_demo):
    markup = "</script><b>x</b>"
    names = wb.Vocabulary(*((*part[:-1], markup) for part in vars(small_demo.vocabulary).values()))
    dataset = wb.Dataset(markup, names, small_demo.stored)
    mime_bundles = [
        {"application/vnd.plotly.v1+json": json.loads(summaries.long_tail(dataset).to_json())},
        {"text/html": summaries.label_shortcuts(dataset, rows=99)},
    ]
    outputs = [nbformat.v4.new_output("display_data", data) for data in mime_bundles]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(outputs=outputs)])
    page = render_report(markup, [notebook])
    assert "<b>x</b>" not in page
    assert "&lt;b&gt;x&lt;/b&gt;" in page


def test_the_demo_is_also_scored_against_its_complete_ground_truth(small_demo, tmp_path):
    study = wb.Study(small_demo, out=tmp_path, settings=TINY_SETTINGS)
    (annotated,), (true,) = (study.scores([wb.Decision()], truth=truth) for truth in (False, True))
    assert "demo-truth (generated)" in summaries.truth_table([true])
    assert true["R@100"] < annotated["R@100"]  # the model has learned the annotation bias


def test_reproduce_names_the_users_files_before_any_work(cli, tmp_path):
    names = ["01-data.ipynb", "results.csv", "report.html"]
    for name in names:
        (tmp_path / name).write_text("user content")
    assert ", ".join(names) in cli("reproduce", "data", out=tmp_path, fails=True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(
        names, "user content"
    )


def test_a_failed_job_leaves_the_report_under_a_long_tmpdir(cli, tmp_path, monkeypatch):
    (long_directory := tmp_path / ("t" * 110)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long_directory))
    out, notebook = tmp_path / "out", write_notebook(tmp_path / "custom.ipynb", "1 + 1")
    cli("reproduce", notebook, out=out)
    expected = {path.name: path.read_bytes() for path in out.glob("[!.]*")}
    write_notebook(notebook, "1 / 0")
    assert "custom.failed.ipynb stopped" in cli("reproduce", notebook, out=out, fails=True)
    assert {name: (out / name).read_bytes() for name in expected} == expected
    cli("reproduce", write_notebook(notebook, "2 + 2"), out=out)
    assert {name for name in os.listdir(out) if name[0] != "."} == {*expected}
    assert "2 + 2" in (out / "custom.ipynb").read_text()


def test_merged_results_keep_warnings_and_rows_that_differ(tmp_path):
    for name, value in ("a", 50.00001), ("b", 50), ("c", 60):
        row = {"method": "TDE", "metric": "R@20", "value": value, "warnings": f"From {name}."}
        pd.DataFrame([row]).to_csv(tmp_path / f"{name}.csv", index=False)
    rows = merge_results(sorted(tmp_path.iterdir()))
    assert rows[["method", "warnings"]].to_numpy().tolist() == [
        ["TDE", "From a."],
        ["TDE (c)", "From c."],
    ]
    assert "<li>Leak in &lt;b&gt;.</li>" in render_report("Title", [], ["Leak in <b>."])


def test_a_negative_value_stays_a_number_in_the_merged_results(tmp_path):
    path, output_path = tmp_path / "notebook.csv", tmp_path / "results.csv"
    path.write_text("method,metric,value\n=A1,gain,-1.5\n=A1,R@20,2\n")
    write_merged_results(merge_results([path]), output_path)
    rows = pd.read_csv(output_path)
    assert rows[["method", "value"]].to_numpy().tolist() == [["'=A1", -1.5], ["'=A1", 2]]
