"""bfloat16 and IEEE float32, on any CPU."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import workbench as wb
from tests.support.paths import (
    PARITY_DIRECTORY,
)
from workbench.common import devices
from workbench.detection.open_vocabulary import OpenVocabularyDetector
from workbench.evidence.evidence import ALL_BRANCHES
from workbench.runs.training.initialization import initialize_new_model
from workbench.runs.training.train import TrainingJob

TASKS = "predcls", "sgcls", "sgdet"
MODELS = "motifs", "vctree", "vtranse", "transformer", "penet", "imp", "kern", "freq"
SOURCES = [("layout", "predcls"), *((x, task) for x in ("frozen", "paper") for task in TASKS)]
CASES = [
    *((model, *source) for model in MODELS for source in SOURCES),
    ("motifs-none", "paper", "sgdet"),
    ("vctree-none", "frozen", "sgdet"),
    ("vtranse-none", "layout", "predcls"),
    ("transformer-none", "paper", "sgcls"),
    *(("px2graph", "hourglass", task) for task in TASKS),
]
SMALL = {"feature_width": 32, "hidden_width": 32, "pair_width": 32, "word_vectors": None}


@pytest.fixture
def _native_bfloat16(monkeypatch):
    """The CPU reports bfloat16 units. torch emulates them where they are absent."""
    capabilities = {**torch.cpu.get_capabilities(), "avx512_bf16": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setattr("workbench.detection.faster_rcnn.SMALL_DETECTOR_PARAMETERS", 0)
    monkeypatch.setattr(
        OpenVocabularyDetector, "detect_objects", lambda _, graphs, *arguments: graphs
    )


def build_training(model, features, task, dataset, directory):
    settings = SMALL | dict(zip(("model", "fusion"), model.split("-"), strict=False))
    settings |= {"features": features, "task": task, "batch_size": 2}
    if features == "paper":
        dataset = wb.load_dataset(PARITY_DIRECTORY / "vg")
        images = dataset.split("test")
        dataset = replace(dataset, stored={"train": images[:2], "val": images[2:3]})
        checkpoint = str(PARITY_DIRECTORY / "checkpoints" / "motifs-sum.pth")
        settings |= {"detector": checkpoint, "score_threshold": 0, "max_boxes": 40}
    start = initialize_new_model(
        dataset, settings | ({"input_side": 32} if model == "px2graph" else {})
    )
    if features == "paper":
        # Emulated convolutions are slow. Among few random proposals, the true boxes are detected.
        detector = start.model.source.detector
        detector.shape = detector.shape.model_copy(update={"short_side": 128, "proposals": 8})
    return TrainingJob(start, dataset.remap_labels(start.metadata.vocabulary), directory)


@pytest.mark.usefixtures("_native_bfloat16")
@pytest.mark.parametrize(("model", "features", "task"), CASES)
def test_bfloat16_trains_and_predicts(model, features, task, small_demo, tmp_path):
    training = build_training(model, features, task, small_demo, tmp_path)
    assert devices.select_compute_dtype(training.settings.precision, devices.CPU) == torch.bfloat16
    batch = next(training.batches(0))
    graphs = batch.targets
    # A CPU trains the relation head in float32, and a GPU in 16 bits.
    for head_dtype in (torch.float32, torch.bfloat16) if model != "freq" else ():
        with devices.autocast(head_dtype, devices.CPU):
            terms = training.objective.train()(batch)
        assert "predicates" in terms or model == "px2graph"
        sum(terms.values()).backward()
        gradients = [x.grad for x in training.model.parameters() if x.grad is not None]
        assert all(x.isfinite().all() for x in [*terms.values(), *gradients])
    training.predictor.measure_means(graphs)
    training.model.requires_grad_(False).source.optimize_for_inference()
    evidence = next(training.predictor(graphs, ALL_BRANCHES))
    assert all(x.dtype == torch.float32 for x in evidence.branches.values())
    assert np.isfinite(wb.Decision()(evidence).predicate_scores).all()
    assert len(evidence.pairs) or model == "px2graph"  # untrained, it may propose none


@pytest.mark.parametrize("backend", [torch.backends, torch.backends.cudnn.conv])
@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_float32_is_ieee_and_restores_the_callers_settings(request, backend, precision):
    def read_settings():
        return [setting.fp32_precision for setting in devices.FP32_SETTINGS]

    request.addfinalizer(partial(setattr, backend, "fp32_precision", backend.fp32_precision))
    backend.fp32_precision = precision
    expected = read_settings()
    with devices.autocast(torch.float32, devices.CPU):
        cudnn = torch.backends.cudnn
        for setting in cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul:
            assert setting.fp32_precision == "ieee"
    assert read_settings() == expected


def test_cudnn_defaults_survive_a_temporary_global_precision(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.backends, "fp32_precision", "tf32")
        with devices.autocast(torch.float32, devices.CPU):
            pass
    assert torch.backends.cudnn.allow_tf32  # raises if the old and new settings disagree
