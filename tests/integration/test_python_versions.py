"""Runs with registered code keep working under another Python version."""

import dataclasses
import json
import runpy
import shutil

import pytest
from IPython.core.compilerop import CachingCompiler

import workbench as wb
from tests.support.paths import STORED_DIRECTORY
from workbench.common import code_fingerprints, registry
from workbench.common.settings import OwnCode
from workbench.data.synthetic.demo import generate_demo

# Version 0.2.0 trained these runs on Python 3.11, one to the end and one to its first validation.
REGISTERED_RUNS = STORED_DIRECTORY / "registered-1"
SOURCE = (REGISTERED_RUNS / "idea.py").read_text()
EXPECTED = json.loads((REGISTERED_RUNS / "expected.json").read_text())
WIDTHS = ("feature", "embedding", "hidden", "pair", "position")
SETTINGS = {f"{name}_width": 4 for name in WIDTHS} | {
    "model": "pool",
    "loss": "smooth",
    "features": "layout",
    "word_vectors": None,
    "epochs": 3,
    "batch_size": 8,
    "precision": "fp32",
}
PORTABLE_SOURCE = """
import dataclasses

@dataclasses.dataclass
class Scaler:
    factor: float = 2.0

    def __call__(self, rows):
        def scale(row: list | tuple) -> list:
            return [self.factor * x for x in row[1:3]]

        assert all(rows), f"{len(rows):>{4}} rows"
        return sorted(map(scale, rows), reverse=True)
"""
# The syntax and outline fingerprints of that class, as Python 3.12.1 computed them.
PYTHON_312_FINGERPRINTS = ("c12ea6e6e7ec2ce42319", "b6e6b8a00b31fc66b716")


@pytest.fixture(autouse=True)
def _clear_registry(monkeypatch):
    monkeypatch.setattr(registry, "_user_components", {})
    monkeypatch.setattr(registry, "_portable_fingerprints", {})


@pytest.fixture(scope="module")
def dataset():
    return generate_demo(train_count=20, test_count=3)


def run_notebook_cell(source):
    """Run source as IPython does, which keeps a cell's text in `linecache`."""
    filename = CachingCompiler().cache(source)
    exec(compile(source, filename, "exec"), namespace := {"__name__": "__main__"})
    return namespace


def run_string(source):
    exec(source, namespace := {"__name__": "__main__"})
    return namespace


def copy_stored_run(state, tmp_path):
    [directory] = shutil.copytree(REGISTERED_RUNS / state, tmp_path / "runs").iterdir()
    return directory


def switch_python_version(monkeypatch):
    """Change the version and every bytecode fingerprint, as another compiler would."""
    monkeypatch.setattr(code_fingerprints, "PYTHON_VERSION", "3.99")
    original = code_fingerprints._BytecodeHasher._describe_value

    def describe_value(hasher, value):
        return [
            *original(hasher, value),
            *["3.99"] * (type(hasher) is code_fingerprints._BytecodeHasher),
        ]

    monkeypatch.setattr(code_fingerprints._BytecodeHasher, "_describe_value", describe_value)


@pytest.mark.parametrize("origin", ["file", "cell"])
def test_released_run_resumes_to_the_released_result(tmp_path, dataset, caplog, origin):
    if origin == "file":
        runpy.run_path(REGISTERED_RUNS / "idea.py")
    else:
        run_notebook_cell(SOURCE)
    resumed = wb.train(dataset, copy_stored_run("interrupted", tmp_path), resume=True)
    assert resumed.history == [pytest.approx(row, rel=1e-4) for row in EXPECTED["history"]]
    assert resumed.evaluate()["R@100"] == pytest.approx(EXPECTED["R@100"])
    assert "other code" not in caplog.text


def test_released_run_scores_without_a_warning(tmp_path, dataset):
    run_notebook_cell(SOURCE)
    scores = wb.Run(copy_stored_run("finished", tmp_path), dataset).evaluate()
    assert scores["R@100"] == pytest.approx(EXPECTED["R@100"])
    assert not scores.warnings


@pytest.mark.parametrize("run_source", [run_notebook_cell, run_string])
def test_fingerprint_survives_a_version_change_and_detects_edits(monkeypatch, run_source):
    run_source(SOURCE)
    stored = OwnCode.model_validate_json(OwnCode.from_registry("context", "pool").model_dump_json())
    switch_python_version(monkeypatch)
    run_source("# A comment.\n" + SOURCE)
    assert registry.get_user_component("context", "pool").fingerprint != stored.fingerprint
    assert not stored.has_changed
    edits = [("SCALE = 1.0", "SCALE = 2.0"), (") - self", ") + self"), ("relu", "tanh")]
    if run_source is run_notebook_cell:  # only the source shows the order of operands
        edits.append(("self.single(boxes) - self.pooled", "self.pooled(boxes) - self.single"))
    for edit in edits:
        run_source(SOURCE.replace(*edit))
        assert stored.has_changed, edit


def test_portable_fingerprints_equal_those_of_python_312():
    namespace = run_notebook_cell(PORTABLE_SOURCE)
    actual = code_fingerprints.compute_portable_fingerprint(namespace["Scaler"])
    assert (actual.syntax, actual.outline) == PYTHON_312_FINGERPRINTS


def test_file_edited_after_import_is_not_used_as_the_running_source(tmp_path):
    (tmp_path / "idea.py").write_text("def f(a, b):\n    return a - b\n")
    function = runpy.run_path(tmp_path / "idea.py")["f"]
    before = code_fingerprints.compute_portable_fingerprint(function)
    (tmp_path / "idea.py").write_text("def f(a, b):\n    return b - a  # edited\n")
    assert before.syntax
    assert code_fingerprints.compute_portable_fingerprint(function) == dataclasses.replace(
        before, syntax=None
    )


def test_worker_receives_the_syntax_fingerprint_of_a_cell(monkeypatch):
    run_notebook_cell(SOURCE)
    expected = OwnCode.from_registry("context", "pool")
    serialized = registry.serialize_user_components()
    registry._user_components.clear()
    registry._portable_fingerprints.clear()
    monkeypatch.setattr("linecache.cache", {})
    registry.restore_user_components(serialized)
    assert expected.portable.syntax
    assert OwnCode.from_registry("context", "pool") == expected


@pytest.mark.parametrize(
    ("source", "reformatted"),
    [
        ("def f(a, b): return g(a, b)", "def f(a, b): return g(a,\n b)"),
        ("class f:\n width: int", "\n\nclass f:\n width: int"),
        ("def f():\n class A: pass", "\n\ndef f():\n class A: pass"),
    ],
)
def test_bytecode_fingerprint_ignores_line_numbers(source, reformatted):
    first, second = (
        code_fingerprints.compute_code_fingerprint(run_string(text)["f"])
        for text in (source, reformatted)
    )
    assert first == second


def test_train_once_finds_a_released_run_until_its_code_is_edited(tmp_path, dataset):
    directory = copy_stored_run("finished", tmp_path)
    run_notebook_cell(SOURCE)
    for _ in range(2):
        assert wb.train_once(dataset, directory.parent, **SETTINGS).path == directory
    run_notebook_cell(SOURCE.replace("relu", "tanh"))
    assert wb.train_once(dataset, directory.parent, **SETTINGS).path != directory


def test_train_once_chooses_none_of_several_released_runs(tmp_path, dataset):
    directory = copy_stored_run("finished", tmp_path)
    copy = shutil.copytree(directory, directory.with_name(directory.name[:-8] + "0" * 8))
    run_notebook_cell(SOURCE)
    assert wb.train_once(dataset, directory.parent, **SETTINGS).path not in (directory, copy)


@pytest.mark.parametrize("features", ["layout", "frozen"])
def test_train_once_finds_a_run_of_another_python_version(tmp_path, dataset, monkeypatch, features):
    settings = SETTINGS | {"features": features, "backbone": "pixels", "epochs": 1}
    run_notebook_cell(SOURCE)
    directory = wb.train_once(dataset, tmp_path, **settings).path
    switch_python_version(monkeypatch)
    assert wb.train_once(dataset, tmp_path, **settings).path == directory
