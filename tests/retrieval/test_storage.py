"""Stored retrieval models."""

import json
import shutil

import pytest
import torch

import workbench as wb
from tests.support.paths import STORED_DIRECTORY
from tests.support.settings import TINY_SETTINGS
from workbench.common.weights import read_tensors, write_weights
from workbench.data.synthetic.demo import generate_demo
from workbench.retrieval import install
from workbench.retrieval.statistics import group_seeds
from workbench.retrieval.train import RetrieverTraining

STORED_MODEL_DIRECTORY = STORED_DIRECTORY / "retrieval-1"

ONE_EPOCH_SETTINGS = {"width": 16, "epochs": 1, "warmup_steps": 0}


def test_format_1_model_reproduces_its_ranks():
    (result,) = wb.Retriever(STORED_MODEL_DIRECTORY / "model.safetensors").evaluate()
    assert result.ranks.tolist() == json.loads((STORED_MODEL_DIRECTORY / "ranks.json").read_text())


def test_format_1_files_opened_by_path_are_never_averaged(tmp_path):
    path = STORED_MODEL_DIRECTORY / "model.safetensors"
    tensors = read_tensors(path)
    metadata = json.loads(tensors["card"].numpy().tobytes())
    metadata["key"] = "another run"
    metadata["about"]["seed"] += 1
    tensors["card"] = torch.tensor(list(json.dumps(metadata).encode()), dtype=torch.uint8)
    write_weights(tmp_path / "other.safetensors", tensors)
    results = (
        wb.Retriever(path).evaluate() + wb.Retriever(tmp_path / "other.safetensors").evaluate()
    )
    assert len(group_seeds(results)) == 2


@pytest.mark.skipif(not install.is_pipeline_installed(), reason=install.MISSING_PIPELINE_MESSAGE)
def test_a_copied_run_reuses_its_retriever_unless_it_is_damaged(tmp_path, monkeypatch):
    dataset = generate_demo(train_count=24, test_count=4)
    run = wb.train(
        dataset, tmp_path / "run", **TINY_SETTINGS | {"features": "layout", "model": "freq"}
    )
    (expected,) = wb.train_retriever(run, **ONE_EPOCH_SETTINGS).evaluate()
    copy = wb.Run(shutil.copytree(run.path, tmp_path / "copy", copy_function=shutil.copy), dataset)
    with monkeypatch.context() as patch:
        patch.setattr(
            RetrieverTraining,
            "train_and_save",
            lambda *_: pytest.fail("The retriever was not reused."),
        )
        wb.train_retriever(copy, **ONE_EPOCH_SETTINGS)

    [path] = copy.path.glob("retrieval/*.safetensors")
    path.write_bytes(path.read_bytes()[:-1000] + bytes(range(250)) * 4)
    with pytest.raises(wb.WorkbenchError, match="checksum"):
        wb.Retriever(path)
    (rebuilt,) = wb.train_retriever(copy, **ONE_EPOCH_SETTINGS).evaluate()
    assert rebuilt.ranks.tolist() == expected.ranks.tolist()


@pytest.mark.skipif(not install.is_pipeline_installed(), reason=install.MISSING_PIPELINE_MESSAGE)
def test_a_format_1_file_in_a_run_is_reused_unless_matching_is_requested(tmp_path, caplog):
    dataset = generate_demo(train_count=24, test_count=4)
    run = wb.train(dataset, tmp_path, features="layout", model="freq")
    [key, _] = RetrieverTraining(run, None, {}).list_legacy_keys(wb.Decision())
    legacy_path = tmp_path / "retrieval" / f"baseline-{key[:12]}.safetensors"
    legacy_path.parent.mkdir()
    shutil.copy(STORED_MODEL_DIRECTORY / "model.safetensors", legacy_path)
    assert wb.train_retriever(run).path == legacy_path
    assert "without graph matching" in caplog.text
    assert wb.train_retriever(run, matching_weight=1).metadata.format == 2
