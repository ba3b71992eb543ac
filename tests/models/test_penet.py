"""PE-Net's losses and initial weights, and its use of the public API alone."""

import ast
import inspect

import pytest
import torch

import workbench as wb
from tests.support.builders import build_batch
from tests.support.untrained_models import TRAIN, build_untrained_model
from workbench.models.heads import penet
from workbench.models.sampling import RandomPairSampler


def test_only_public_names_are_imported():
    tree = ast.parse(inspect.getsource(penet))
    imported_names = [
        alias.name
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom) and "workbench" in ast.unparse(node)
        for alias in node.names
    ]
    assert "PairwiseHead" in imported_names
    assert not any(getattr(node, "level", 0) for node in ast.walk(tree))
    for name in imported_names:
        assert getattr(wb, name) is getattr(penet, name)


@pytest.mark.parametrize(("negative_count", "expected"), [(1, 5.0), (2, 1.75), (10, 1.75)])
def test_margin_loss_of_a_worked_example(negative_count, expected):
    """The squared distances are (1, 0, 4) and (9, 4, 0), and the targets 0 and 1."""
    prototypes, relations = torch.tensor([[0.0], [1], [3]]), torch.tensor([[1.0], [3]])
    loss = penet.compute_margin_loss(
        relations, prototypes, torch.tensor([0, 1]), 2.5, negative_count
    )
    # With one negative: (3.5 + 6.5) / 2. With both: (1.5 + 2) / 2.
    assert loss.item() == expected


def test_prototype_losses_of_worked_examples():
    prototypes = torch.tensor([[2.0, 0], [0, 1], [4, 0]], requires_grad=True)
    # The rows of cosines are (1, 0, 1), (0, 1, 0) and (1, 0, 1).
    assert penet.compute_similarity_loss(prototypes).item() == pytest.approx((2 * 2**0.5 + 1) / 9)
    loss = penet.compute_separation_loss(prototypes, 7)  # the nearest are at 4, 5 and 4
    assert loss.item() == pytest.approx(8 / 3)
    loss.backward()  # a prototype gets no gradient for being another's nearest
    torch.testing.assert_close(prototypes.grad, torch.tensor([[4.0, 0], [4, -2], [-4, 0]]) / 3)


def compute_head_losses(**hyperparameters):
    model, _, _ = build_untrained_model(model="penet", penet=hyperparameters)
    output = model(build_batch(model.source, TRAIN[:4]), pair_sampler=RandomPairSampler(False, 32))
    return model.compute_losses(output, torch.nn.CrossEntropyLoss())


def test_hyperparameters_scale_their_losses():
    default, scaled = compute_head_losses(), compute_head_losses(separation_weight=3)
    names = {"predicates", "prototype_margin", "prototype_similarity", "prototype_separation"}
    assert default.keys() == names
    assert default["prototype_separation"] > 0
    for name in names:
        factor = 3 if name == "prototype_separation" else 1
        torch.testing.assert_close(scaled[name], factor * default[name])


def test_word_vectors_initialize_the_embeddings_except_the_background_predicate():
    model, _, _ = build_untrained_model(model="penet", embedding_width=5)
    background = model.head.predicate_embedding.weight[0].clone()
    class_vectors, predicate_vectors = torch.randn(2, 4, 5, device=background.device)
    model.initialize_parameters(TRAIN, class_vectors, predicate_vectors)
    assert torch.equal(model.head.class_embedding.weight, class_vectors)
    assert torch.equal(model.head.predicate_embedding.weight[1:], predicate_vectors[1:])
    assert torch.equal(model.head.predicate_embedding.weight[0], background)


def test_the_training_and_inference_paths_agree_without_dropout():
    model, objects, pairs = build_untrained_model(model="penet", penet={"dropout": 0})
    union_features = model.source.compute_union_features(objects, pairs)
    outputs = [model.head.train(mode)(objects, pairs, union_features) for mode in (True, False)]
    torch.testing.assert_close(*(output.predicate_logits for output in outputs))
