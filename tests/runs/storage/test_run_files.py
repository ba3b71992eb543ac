"""The stored evidence of a run, and the handling of its damaged files."""

import json
import os
import shutil

import pytest
import torch

import workbench as wb
from workbench.runs.storage.checkpoints import read_metrics


@pytest.fixture
def run(tiny_run, small_demo, tmp_path):
    source = tiny_run(features="layout").path
    ignored = shutil.ignore_patterns("evidence", "tuning")
    return wb.Run(shutil.copytree(source, tmp_path / "run", ignore=ignored), small_demo)


def zero_third_quarter(path):
    content = bytearray(path.read_bytes())
    quarter = len(content) // 4
    content[2 * quarter : 3 * quarter] = bytes(quarter)
    path.write_bytes(content)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-20])


def edit_index(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"sigmoid": True}))


def read_logits(stored):
    return torch.cat(
        [logits for _, evidence in stored for _, logits in sorted(evidence.branches.items())]
    )


@pytest.mark.parametrize(
    ("name", "corrupt_file"),
    [
        ("0.safetensors", zero_third_quarter),
        ("0.safetensors", os.remove),
        ("index.json", lambda path: path.write_text("")),
        ("index.json", edit_index),
    ],
)
def test_damaged_evidence_is_recomputed(run, name, corrupt_file):
    stored = run.evidence()
    expected, content = read_logits(stored), (stored.directory / name).read_bytes()
    corrupt_file(stored.directory / name)
    assert torch.equal(read_logits(run.evidence()), expected)
    assert (stored.directory / name).read_bytes() == content


def test_a_copied_run_reuses_its_evidence(run, tmp_path, monkeypatch):
    expected = read_logits(run.evidence())
    copy = shutil.copytree(run.path, tmp_path / "copy", copy_function=shutil.copyfile)
    monkeypatch.setattr(wb.Run, "record", None)
    assert torch.equal(read_logits(wb.Run(copy, run.dataset).evidence()), expected)


def test_eviction_keeps_other_directories(run):
    notes = run.path / "evidence" / "mine" / "notes.txt"
    notes.parent.mkdir(parents=True)
    notes.write_text("mine")
    run.evidence(budget=1)
    assert notes.read_text() == "mine"


@pytest.mark.parametrize("corrupt_file", [truncate_file, zero_third_quarter])
@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("run.json", wb.Run),
        ("metrics.json", read_metrics),
        ("log.jsonl", lambda path: wb.Run(path).history),
    ],
)
def test_error_names_a_damaged_file(run, name, read, corrupt_file):
    corrupt_file(run.path / name)
    with pytest.raises(wb.WorkbenchError, match=name + ", line 2" * (name == "log.jsonl")):
        read(run.path)
