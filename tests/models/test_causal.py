"""The causal model: initialization, counterfactual values and loss terms."""

from types import SimpleNamespace

import pytest
import torch

from tests.support.builders import VOCABULARY, build_batch
from tests.support.untrained_models import TRAIN, build_untrained_model
from workbench.evidence.predictor import Predictor
from workbench.models.losses import build_predicate_loss
from workbench.models.sampling import count_training_examples

COUNTS = torch.tensor([1000.0, 100, 10])


def test_counterfactual_prior_of_given_labels_is_mean_over_training_label_pairs():
    model, objects, _ = build_untrained_model()
    model.update_label_statistics(TRAIN)
    [evidence] = Predictor(model, VOCABULARY, False)(objects.graphs, {"wiped_prior"})
    labels = torch.tensor(TRAIN.labels)
    mean = model.prior.table.view(4, 4, 4)[labels[:, None], labels].mean((0, 1))
    torch.testing.assert_close(evidence.branch("wiped_prior"), mean.expand(len(evidence.pairs), 4))


def test_intervention_means_include_every_batch():
    model, _, _ = build_untrained_model()
    model.source.images_per_pass = 5
    Predictor(model, VOCABULARY, False).measure_means(TRAIN)
    embedded = model.context.edge_embedding(torch.tensor(TRAIN.labels)).mean(0)
    torch.testing.assert_close(model.context.edge_node.mean[: len(embedded)], embedded)


def test_head_biases_sum_to_log_predicate_frequencies():
    model, _, _ = build_untrained_model(auxiliary_tau=0)
    counts = count_training_examples(TRAIN, 4, model.settings.max_pairs)
    start = (model.heads["context"].bias + model.visual_head.bias).exp()
    assert start.tolist() == pytest.approx(counts / counts.sum())


@pytest.mark.parametrize(
    ("fusion", "branch_names"), [("sum", ["context", "visual", "prior"]), ("gate", ["context"])]
)
def test_auxiliary_losses_use_single_branches(tiny_run, fusion, branch_names):
    run = tiny_run(fusion=fusion, auxiliary_weight=0.3, epochs=1)
    [evidence] = run.record(image := run.split()[0])
    pairs, targets = torch.tensor(evidence.pairs), torch.arange(len(evidence.pairs)) % 3
    sample, loss = torch.column_stack([pairs, targets]), build_predicate_loss("ce", COUNTS)
    expected = {name: 0.3 * loss(evidence.branch(name), targets) for name in branch_names}
    expected["predicates"] = loss(evidence.factual(), targets)
    sampler = SimpleNamespace(sample_pairs=lambda *_: sample.numpy())
    output = run.model(build_batch(run.model.source, image), pair_sampler=sampler)
    torch.testing.assert_close(run.model.compute_losses(output, loss), expected)


def test_x2y_tr_predicts_from_context_branch_only(tiny_run):
    run = tiny_run(x_only=True)
    evidence = next(run.record(run.split()))
    torch.testing.assert_close(evidence.factual(), evidence.branch("context"))
    assert run.evaluate().about["method"] == "X2Y-Tr"
