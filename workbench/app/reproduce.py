"""`workbench reproduce`: running notebooks with papermill, and merging their results."""

import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import nbformat
import pandas as pd
import papermill
from nbclient.exceptions import DeadKernelError

from workbench.app.kernel import NotebookKernel
from workbench.app.notebooks import find_notebook
from workbench.common.errors import WorkbenchError, format_list, resolve_choice
from workbench.common.files import resolve_path
from workbench.common.outputs import (
    LOCK_FILE,
    check_output_paths,
    lock_directory,
    stage_output_files,
)
from workbench.common.parameters import parse_value
from workbench.common.progress import is_batch_job
from workbench.common.settings import Settings
from workbench.data.load import load_dataset
from workbench.metrics.results import LABEL_COLUMNS, write_csv
from workbench.runs.study import FAILURES_FILENAME, default_out
from workbench.views.report import render_report

DEFAULT_NOTEBOOKS = ("data", "training", "effects", "csl-nrf", "explorer")
SHARED_PARAMETERS = {"data", "images", "out", "seeds", "settings"}  # these have dedicated options
TEXT_PARAMETERS = {"image", "photo", "boxes", "checkpoint", "query"}  # not parsed as numbers
RESULTS_FILE = "results.csv"
REPORT_FILE = "report.html"
VALUE_RESOLUTION = 1e-4  # the tables notebook rounds its values to this


def reproduce_notebooks(
    names: list[str],
    data: str,
    image_directory: Path | None,
    output_directory: Path | None,
    seed_count: int,
    settings: dict[str, Any],
    assignments: list[str],
) -> str:
    """Run notebooks, and write the executed notebooks, results.csv and report.html.

    Finished runs in `output_directory` are reused if their data and settings are the same.

    Args:
        names: Notebook names or files. If empty, `DEFAULT_NOTEBOOKS`.
        data: The dataset, as for `load_dataset`.
        image_directory: The directory of the image files, if it is outside the dataset.
        output_directory: None selects `default_out` of the dataset's name.
        seed_count: The number of seeds to train each model with.
        settings: Overrides of `Settings` fields.
        assignments: NAME=VALUE strings for the parameters of individual notebooks.

    Returns:
        A message that names the written files.

    Raises:
        WorkbenchError: If an argument is invalid, or a notebook or one of its jobs fails.
    """
    notebooks = list(dict.fromkeys(find_notebook(name) for name in names or DEFAULT_NOTEBOOKS))
    Settings.create(**settings)  # report an invalid setting before any work
    specific_parameters = _assign_notebook_parameters(notebooks, assignments)
    dataset = load_dataset(data, image_directory)
    dataset.split("test")  # report a missing test split before training
    output_directory = resolve_path(output_directory or default_out(dataset.name))
    shared_parameters = {
        "data": str(dataset.path or data),
        "images": dataset.images and str(dataset.images),
        "out": str(output_directory),
        "seeds": seed_count,
        "settings": settings,
    }
    parameters = {path: shared_parameters | specific_parameters[path] for path in notebooks}
    _check_outputs(notebooks, output_directory)
    # The default notebooks share a kernel, to import once. Others may leave state in their kernel.
    groups = [[path] for path in notebooks] if names else [notebooks]
    with lock_directory(output_directory):  # two jobs would mix their rows in the one report
        return _write_report(output_directory, dataset.title, groups, parameters)


def _check_outputs(notebooks: list[Path], output_directory: Path) -> None:
    """Raise if an output would replace an input notebook, another output or a user's file."""
    for notebook in notebooks:
        if output_directory / notebook.name == notebook.resolve():
            raise WorkbenchError(
                f"{notebook} would be overwritten. Specify another directory with --out."
            )
    output_names = [*(notebook.name for notebook in notebooks), RESULTS_FILE, REPORT_FILE]
    if duplicates := [name for name, count in Counter(output_names).items() if count > 1]:
        raise WorkbenchError(f"Several notebooks are named {format_list(duplicates)}. Rename one.")
    check_output_paths(output_directory, output_names)


def _write_report(
    output_directory: Path,
    title: str,
    groups: list[list[Path]],
    parameters: dict[Path, dict[str, Any]],
) -> str:
    """Run each group of notebooks in one kernel, and replace the report once all have finished."""
    start_marker = output_directory / LOCK_FILE
    start_marker.touch()  # the file system's clock may differ from this machine's
    start_time = start_marker.stat().st_mtime_ns
    failed_names = [_get_failed_name(notebook) for notebook in parameters]
    with stage_output_files(output_directory, obsolete_names=failed_names) as staging_directory:
        executed = []
        for group in groups:
            executed += _execute_group(group, parameters, staging_directory, output_directory)
        # Older result files belong to an earlier job, which may have used other data.
        result_paths = sorted(output_directory.glob("results/[!.]*.csv"))
        new_paths = [path for path in result_paths if path.stat().st_mtime_ns >= start_time]
        rows = merge_results(new_paths)
        write_merged_results(rows, staging_directory / RESULTS_FILE)
        warnings = [text for text in rows["warnings"].unique() if text]
        page = render_report(f"Unbiased scene graphs on {title}", executed, warnings, rows)
        (staging_directory / REPORT_FILE).write_text(page, encoding="utf-8")
    summary = f"Wrote {output_directory / REPORT_FILE}, {RESULTS_FILE} and the notebooks."
    failures_path = output_directory / FAILURES_FILENAME
    if failures_path.exists() and failures_path.stat().st_mtime_ns >= start_time:
        raise WorkbenchError(f"{summary} Some of the work failed; see {failures_path}.")
    return summary


def _execute_group(
    notebooks: list[Path],
    parameters: dict[Path, dict[str, Any]],
    staging_directory: Path,
    output_directory: Path,
) -> list[Any]:
    """Execute notebooks in one kernel. One that fails is saved to `output_directory`."""
    executed = []
    with NotebookKernel() as kernel:
        for notebook in notebooks:
            target = staging_directory / notebook.name
            try:
                executed.append(_execute_notebook(notebook, target, parameters[notebook], kernel))
            except papermill.PapermillExecutionError as error:
                saved_path = _save_failed_notebook(target, output_directory)
                raise WorkbenchError(
                    f"{saved_path} stopped with {error.ename}: {error.evalue}"
                ) from None
    return executed


def _get_failed_name(notebook: Path) -> str:
    return f"{notebook.stem}.failed.ipynb"


def _save_failed_notebook(staged_path: Path, output_directory: Path) -> Path:
    """Save a notebook that shows an error, without replacing that of an earlier job."""
    path = output_directory / staged_path.name
    if path.exists():
        path = output_directory / _get_failed_name(path)
    with stage_output_files(output_directory) as staging_directory:
        staged_path.replace(staging_directory / path.name)
    return path


def merge_results(paths: list[Path]) -> pd.DataFrame:
    """Concatenate the notebooks' rows, as text, with one row for each evaluation and metric.

    Two notebooks may report different values under the same labels, if their models differ in a
    setting. The later one's `method` then gets the name of its file in parentheses.
    """
    keys = [*LABEL_COLUMNS, "metric"]
    method_columns = ["dataset", "task", "model", "method"]
    merged = pd.DataFrame(columns=[*keys, "value", "warnings"], dtype=str)
    for path in paths:
        rows = pd.read_csv(path, keep_default_na=False, dtype=str)
        rows = rows.reindex(columns=rows.columns.union([*keys, "value"], False), fill_value="")
        overlap = rows.merge(merged, on=keys)
        new_values = pd.to_numeric(overlap["value_x"], errors="coerce")
        old_values = pd.to_numeric(overlap["value_y"], errors="coerce")
        conflicts = overlap.loc[(new_values - old_values).abs() > VALUE_RESOLUTION, method_columns]
        conflicting_methods = conflicts.set_index(method_columns).index
        is_conflict = rows.set_index(method_columns).index.isin(conflicting_methods)
        rows.loc[is_conflict, "method"] += f" ({path.stem})"
        merged = pd.concat([merged, rows]).fillna("").drop_duplicates(keys)
    return merged


def write_merged_results(rows: pd.DataFrame, path: Path) -> None:
    """Write the text rows of `merge_results`. As text, a negative value would be quoted."""
    is_negative = pd.to_numeric(rows["value"], errors="coerce") < 0
    values = [
        float(text) if is_number else text
        for text, is_number in zip(rows["value"], is_negative, strict=True)
    ]
    write_csv(rows.assign(value=values), path)


def _assign_notebook_parameters(
    notebooks: list[Path], assignments: list[str]
) -> dict[Path, dict[str, Any]]:
    """Parse NAME=VALUE strings, and give each to the notebooks that have that parameter."""
    parameters: dict[Path, dict[str, Any]] = {notebook: {} for notebook in notebooks}
    if not assignments:
        return parameters
    declared_names = {
        notebook: papermill.inspect_notebook(_escape_braces(notebook)).keys() - SHARED_PARAMETERS
        for notebook in notebooks
    }
    valid_names = sorted({name for names in declared_names.values() for name in names})
    if not valid_names:
        raise WorkbenchError("These notebooks have no parameter that -p can set.")
    for assignment in assignments:
        name, _, text = (part.strip() for part in assignment.partition("="))
        name = resolve_choice("parameter", name, valid_names)
        if not text:
            raise WorkbenchError(f"The parameter {name} needs a value, as in -p {name}=VALUE.")
        for notebook in notebooks:
            if name in declared_names[notebook]:
                parameters[notebook][name] = _parse_parameter(name, text)
    return parameters


def _parse_parameter(name: str, text: str) -> Any:
    """Parse YAML, except that an id, a path or a sentence stays as it was typed."""
    if name in TEXT_PARAMETERS and not re.fullmatch(r"""null|None|".*"|'.*'|\[.*]""", text):
        return text
    return parse_value(name, text)


def _escape_braces(path: Path) -> str:
    """Escape a path for papermill, which reads it as a format string."""
    return str(path).replace("{", "{{").replace("}", "}}")


def _execute_notebook(
    notebook: Path, target: Path, parameters: dict[str, Any], kernel: NotebookKernel
) -> Any:
    """Execute `notebook` to the file `target`, print its warnings, and return it as a node."""
    print(f"Running {notebook.stem}", file=sys.stderr)
    try:
        papermill.execute_notebook(
            _escape_braces(notebook),
            _escape_braces(target),
            parameters=parameters,
            kernel_name="python3",
            km=kernel,
            progress_bar=not is_batch_job(),
            stdout_file=sys.stderr,  # a long notebook prints its progress
            request_save_on_cell_execute=False,
        )
    except DeadKernelError:
        raise WorkbenchError(
            f"The process of {notebook.stem} died, perhaps because it ran out of memory. "
            "Finished runs are kept."
        ) from None
    kernel.reset_namespace()
    executed = nbformat.read(target, as_version=4)
    for warning in _collect_warnings(executed):
        print(warning, end="", file=sys.stderr)
    return executed


def _collect_warnings(notebook: Any) -> list[str]:
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    texts = [output.text for output in outputs if output.get("name") == "stderr"]
    return list(dict.fromkeys(texts))
