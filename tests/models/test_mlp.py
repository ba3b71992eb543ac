"""The MLP head, and the `balanced` preset that selects it."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import workbench as wb
from tests.support.builders import build_batch
from tests.support.untrained_models import DATA, TRAIN, build_untrained_model
from workbench.models.sampling import PairSampler
from workbench.runs.training.initialization import resolve_settings


def compute_logits(model, objects, pairs):
    return model.head(objects, pairs, None).predicate_logits


def test_a_new_head_predicts_the_training_frequencies():
    model, objects, pairs = build_untrained_model(preset="balanced")
    counts = np.bincount(TRAIN.relations[:, 2])[1:]
    probabilities = compute_logits(model, objects, pairs)[:, 1:].softmax(1).detach().cpu()
    np.testing.assert_allclose(probabilities, [counts / counts.sum()] * len(pairs), rtol=1e-5)


def test_background_pairs_train_only_the_background_network():
    model, objects, pairs = build_untrained_model(preset="balanced")
    head = model.head
    logits = compute_logits(model, objects, pairs)
    F.cross_entropy(logits, logits.new_zeros(len(pairs), dtype=torch.int64)).backward()
    assert head.background_classifier.weight.grad.abs().max() > 1e-3
    assert head.predicate_classifier.weight.grad.abs().max() < 1e-6


def test_predicates_with_equal_word_vectors_share_their_weights():
    model, objects, pairs = build_untrained_model(preset="balanced", embedding_width=5)
    predicate_vectors = torch.eye(5)[[0, 1, 1, 2]]
    model.initialize_parameters(TRAIN, None, predicate_vectors)
    torch.nn.init.normal_(model.head.name_projection)
    offsets = compute_logits(model, objects, pairs)[:, 1:] - model.head.predicate_classifier.bias
    torch.testing.assert_close(offsets[:, 0], offsets[:, 1])
    assert not torch.allclose(offsets[:, 0], offsets[:, 2])


@pytest.mark.parametrize(("rate", "is_training"), [(0.999999, True), (0, True), (0.999999, False)])
def test_geometry_dropout_hides_the_geometry_only_in_training(rate, is_training):
    hyperparameters = {"dropout": 0, "geometry_dropout": rate}
    model, _, _ = build_untrained_model(
        preset="balanced", label_dropout=0, pair_mlp=hyperparameters
    )
    head = model.train(is_training).head
    labels = torch.ones(2, 2, dtype=torch.int64, device=head.class_vectors.device)
    geometry = torch.randn(2, head.pair_geometry_width, device=labels.device)
    first, second = head.predicate_encoder(head.class_vectors, labels, geometry, None)
    assert torch.allclose(first, second) == (is_training and rate > 0)


def test_a_sigmoid_loss_gets_unnormalized_logits():
    model, objects, pairs = build_untrained_model(preset="balanced", loss="csl")
    torch.nn.init.constant_(model.head.predicate_classifier.bias, 2)
    assert (compute_logits(model, objects, pairs)[:, 1:] == 2).all()


def test_the_preset_samples_each_predicate_of_a_pair_once():
    model, _, _ = build_untrained_model(preset="balanced")
    boxes = [[0, 0, 5, 5], [2, 2, 9, 9]]
    graphs = wb.SceneGraphs.single("image", boxes, [1, 2], [[0, 1, 1], [0, 1, 2], [0, 1, 2]])
    output = model(build_batch(model.source, graphs), pair_sampler=PairSampler(model.settings))
    assert output.pair_indices.tolist() == [[0, 1], [0, 1], [1, 0]]
    assert output.predicate_targets.tolist() == [1, 2, 0]


def test_the_preset_is_rejected_where_it_has_no_meaning():
    with pytest.raises(wb.WorkbenchError, match="got preset='balanced'"):
        resolve_settings(DATA, {"preset": "balanced", "model": "px2graph"})
    with pytest.raises(wb.WorkbenchError, match="preset"):
        wb.DetectorSettings.create(preset="balanced")


def test_the_preset_learns_labels_and_predicates_from_pixels(tiny_run):
    run = tiny_run(preset="balanced", task="sgcls", epochs=14)
    assert (run.settings.model, run.model.head.requires_union_features) == ("pair_mlp", True)
    scores = run.evaluate(split="val")
    assert scores.about["method"] == "Balanced"
    assert scores["R@100"] > 50
