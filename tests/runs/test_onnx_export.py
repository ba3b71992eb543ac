"""Exported graphs in ONNX Runtime against PyTorch. One export takes several seconds."""

import json
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import workbench as wb
from workbench.common import registry
from workbench.runs import onnx_export
from workbench.runs.onnx_export import export_onnx

BOX_COUNTS = 0, 1, 2, 3, 7, 30
LAYOUT_SETTINGS = {"features": "layout", "word_vectors": None}


@pytest.fixture(autouse=True)
def _clear_registry(monkeypatch):
    monkeypatch.setattr(registry, "_user_components", {})


def generate_image(run, box_count):
    """Return random boxes. Two of them have the same x center, which MOTIFS sorts by."""
    rng = np.random.default_rng(100 + box_count)
    corners, sizes = rng.uniform(0, 500, (2, box_count, 2))
    boxes = np.hstack([corners, corners + sizes])
    boxes[2:3, ::2] = boxes[:1, ::2]
    labels = rng.integers(1, len(run.vocabulary.classes), box_count)
    scores = rng.uniform(0.1, 1, box_count)
    return wb.SceneGraphs.from_arrays(["a"], [box_count], boxes, labels, scores=scores)


def assert_equal_to_torch(path, run, decision):
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    for box_count in BOX_COUNTS:
        image = generate_image(run, box_count)
        [expected] = run.predict(image, decision)
        inputs = {"boxes": image.boxes, "labels": image.labels, "box_scores": image.scores}
        pairs, predicates, scores, predicate_scores = session.run(None, inputs)
        np.testing.assert_allclose(scores, expected.triplet_scores, rtol=1e-3, atol=1e-7)
        assert pairs.shape == expected.pairs.shape
        # Scores that differ only by rounding may be in either order.
        rows, expected_rows = np.lexsort(pairs.T), np.lexsort(expected.pairs.T)
        np.testing.assert_array_equal(pairs[rows], expected.pairs[expected_rows])
        np.testing.assert_array_equal(predicates[rows], expected.predicates[expected_rows])
        np.testing.assert_allclose(
            predicate_scores[rows], expected.predicate_scores[expected_rows], atol=1e-5
        )
    assert len(pairs) > 0


def test_shipped_model_with_a_decision_equals_torch(cli, tmp_path):
    path = tmp_path / "model.onnx"
    options = {"effect": "te", "nrf": 0.9, "top": 20, "tau": 0.5, "foreground": 0.5}
    assert "TE+LA(0.5)+FG(0.5)+NRF(0.9)" in cli("export", out=path, **options)
    run = wb.Run("default")
    assert_equal_to_torch(path, run, wb.Decision(**options))

    properties = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map
    metadata = {key: json.loads(value) for key, value in properties.items()}
    assert tuple(metadata["classes"]) == run.vocabulary.classes
    assert tuple(metadata["predicates"]) == run.vocabulary.predicates
    assert wb.Decision(**metadata["decision"]) == wb.Decision(**options)
    assert [*metadata["inputs"]] == ["boxes", "labels", "box_scores"]
    assert [*metadata["outputs"]] == ["pairs", "predicates", "scores", "predicate_scores"]
    assert b"causal.py" not in path.read_bytes()


@pytest.mark.quality
@pytest.mark.parametrize(
    ("settings", "decision"),
    [
        ({"model": "freq"}, wb.Decision()),
        ({"model": "imp"}, wb.Decision(nrf=0.99)),
        ({"model": "pair_mlp"}, wb.Decision(tau=1)),
        ({"model": "penet"}, wb.Decision()),
        ({"model": "vtranse", "fusion": "gate", "loss": "bce"}, wb.Decision("tde")),
        ({"model": "transformer"}, wb.Decision("nde")),
        ({"model": "motifs", "fusion": "none"}, wb.Decision()),
    ],
    ids=["freq", "imp", "pair_mlp", "penet", "vtranse", "transformer", "motifs-none"],
)
def test_builtin_model_equals_torch(tiny_run, tmp_path, settings, decision):
    run = tiny_run(**LAYOUT_SETTINGS, **settings)
    assert_equal_to_torch(export_onnx(run, tmp_path / "model.onnx", decision), run, decision)


@pytest.mark.quality
def test_sparse_frequency_prior_equals_torch(small_demo, tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.models.frequency_prior.MAX_DENSE_ENTRIES", 0)
    run = wb.train(small_demo, tmp_path / "run", model="freq", **LAYOUT_SETTINGS)
    assert run.model.prior.label_pairs is not None
    assert_equal_to_torch(export_onnx(run, tmp_path / "model.onnx"), run, wb.Decision())


class MeanContext(nn.Module):
    def __init__(self, input_width, output_width):
        super().__init__()
        self.layer = nn.Linear(input_width, output_width)

    def forward(self, boxes, present):
        states = self.layer(boxes) * present[..., None]
        return states + states.sum(1, keepdim=True) / present.sum(1)[:, None, None]


class HostCountHead(wb.RelationHead):
    def __init__(self, settings, feature_width, class_count, predicate_count):
        super().__init__(settings, feature_width, class_count, predicate_count)
        self.layer = nn.Linear(feature_width, predicate_count)

    def forward(self, objects, pair_indices, union_features):
        return wb.HeadOutput(self.layer(union_features) * len(objects.graphs.boxes))


@pytest.mark.quality
def test_registered_code_is_exported_or_refused(tiny_run, tmp_path):
    path = tmp_path / "model.onnx"
    wb.register_head("host_count")(HostCountHead)
    with pytest.raises(wb.WorkbenchError, match=r"'host_count'.*differ from PyTorch"):
        export_onnx(tiny_run(**LAYOUT_SETTINGS, model="host_count"), path)
    assert not path.exists()
    wb.register_context("mean")(MeanContext)
    run = tiny_run(**LAYOUT_SETTINGS, model="mean")
    assert_equal_to_torch(export_onnx(run, path, wb.Decision("tde")), run, wb.Decision("tde"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "vctree"}, "model='vctree' cannot be exported to ONNX: it builds"),
        ({"model": "kern"}, "model='kern' cannot be exported to ONNX: it splits"),
        ({"model": "px2graph"}, "model='px2graph' cannot be exported to ONNX: it proposes"),
        ({"features": "frozen"}, "features='frozen' cannot be exported to ONNX"),
        ({"features": "paper"}, "features='paper' cannot be exported to ONNX"),
    ],
)
def test_unsupported_run_is_refused_by_name(tmp_path, settings, message):
    run = wb.Run("default")
    run.settings = run.settings.model_copy(update=settings)
    with pytest.raises(wb.WorkbenchError, match=message):
        export_onnx(run, tmp_path / "model.onnx")
    assert not [*tmp_path.iterdir()]


def test_invalid_requests_are_refused_before_tracing(tmp_path, monkeypatch):
    monkeypatch.delattr(onnx_export, "_trace_model")
    run, path = wb.Run("default"), tmp_path / "model.onnx"
    with pytest.raises(wb.WorkbenchError, match=r"ends in \.onnx"):
        export_onnx(run, tmp_path / "model.json")
    wb.register_rule("negated")(lambda evidence: torch.neg(evidence.factual()))
    with pytest.raises(wb.WorkbenchError, match="effect='negated' cannot be exported"):
        export_onnx(run, path, wb.Decision("negated"))
    path.write_text("the user's file")
    with pytest.raises(wb.WorkbenchError, match="which you wrote"):
        export_onnx(run, path)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(wb.WorkbenchError, match=r"\[onnx\]"):
        export_onnx(run, tmp_path / "other.onnx")
