"""Identities between the causal effects, and the inputs that each decision may depend on."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.support.builders import record_effect_logits
from tests.support.evidence import generate_evidence
from workbench.decision.effects import CONTRASTS, EFFECTS, compute_effect_logits

MODELS = ["motifs", "vctree", "vtranse"]
hypothesis_settings = settings(max_examples=25, deadline=None, derandomize=True)


@hypothesis_settings
@given(st.integers(0, 10**6), st.sampled_from(["sum", "gate"]))
def test_total_effect_has_both_decompositions(seed, fusion):
    evidence = generate_evidence(seed, fusion)
    effect = {name: compute_effect_logits(evidence, name) for name in CONTRASTS}
    torch.testing.assert_close(effect["te"], effect["tde"] + effect["nie"])
    torch.testing.assert_close(effect["te"], effect["tie"] + effect["nde"])
    for name, (treatment, reference) in CONTRASTS.items():  # SUM's shortcut equals the definition
        torch.testing.assert_close(
            effect[name], evidence.outcome(*treatment) - evidence.outcome(*reference)
        )


@hypothesis_settings
@given(st.integers(0, 10**6))
def test_shared_branches_cancel(seed):
    summed, gated = generate_evidence(seed, "sum"), generate_evidence(seed, "gate")
    branches = summed.branches
    for name in "tde", "nde":
        torch.testing.assert_close(
            compute_effect_logits(summed, name), branches["context"] - branches["wiped_context"]
        )
    for name in "nie", "tie":
        torch.testing.assert_close(
            compute_effect_logits(summed, name), branches["soft_prior"] - branches["wiped_prior"]
        )
    torch.testing.assert_close(
        compute_effect_logits(summed, "x2y") - branches["wiped_context"],
        compute_effect_logits(summed, "tde"),
    )
    gates = [
        (branches["wiped_gate"] + branches["visual"] + branches[prior]).sigmoid()
        for prior in ("soft_prior", "wiped_prior")
    ]
    torch.testing.assert_close(
        compute_effect_logits(gated, "nie"), branches["wiped_context"] * (gates[0] - gates[1])
    )
    shifted = replace(summed, branches=branches | {"context": branches["context"] + 7})
    torch.testing.assert_close(shifted.scores(shifted.factual()), summed.scores(summed.factual()))


@hypothesis_settings
@given(st.integers(0, 10**6), st.sampled_from([*EFFECTS]), st.floats(0, 1), st.booleans())
def test_nrf_reads_the_factual_background_under_any_effect(seed, effect, threshold, sigmoid):
    evidence = generate_evidence(seed, "sum", sigmoid)
    logits = evidence.factual()
    background = (logits.sigmoid() if sigmoid else logits.softmax(1))[:, 0]
    kept = wb.Decision(effect, threshold)(evidence)
    assert sorted(kept.pairs.tolist()) == evidence.pairs[(background < threshold).numpy()].tolist()
    assert ((np.diff(kept.triplet_scores) <= 0) | (np.diff(kept.pair_image_indices) > 0)).all()


@pytest.mark.parametrize("effect", [*EFFECTS])
def test_an_untrained_predicate_is_never_predicted(effect):
    evidence = replace(generate_evidence(3, "sum"), untrained=np.arange(5) == 2)
    assert set(wb.Decision(effect)(evidence).predicates) == {1, 3, 4}


@pytest.mark.parametrize("fusion", ["sum", "gate"])
@pytest.mark.parametrize("model", MODELS)
def test_scores_are_independent_of_batch_size_and_recorded_branches(tiny_run, model, fusion):
    run = tiny_run(task="sgcls", model=model, fusion=fusion, precision="fp32")
    graphs = run.split()[:8]
    (batch_evidence,) = run.record(graphs)
    for effect in EFFECTS:
        per_image = wb.Predictions.concat(
            [next(run.predict(image, wb.Decision(effect))) for image in graphs]
        )
        batch = wb.Decision(effect)(batch_evidence)
        scores = [
            predictions.predicate_scores[np.lexsort(predictions.pairs.T)]
            for predictions in (per_image, batch)
        ]
        np.testing.assert_allclose(*scores, atol=1e-4, rtol=0)


def test_sum_effects_need_no_union_feature_and_all_come_from_one_pass(tiny_run, monkeypatch):
    run, passes = tiny_run(), []
    run.model.source.register_forward_hook(lambda *_: passes.append(1))
    run.compare([wb.Decision(effect, nrf) for effect in EFFECTS for nrf in (None, 0.5)])
    assert len(passes) == 1
    monkeypatch.setattr(run.model.source, "compute_union_features", None)
    assert run.compare([wb.Decision(effect) for effect in CONTRASTS])[0]["R@100"] > 0


@pytest.mark.parametrize("fusion", ["sum", "gate"])
def test_in_predcls_only_the_mean_label_gives_an_indirect_effect(tiny_run, small_demo, fusion):
    path, graphs = tiny_run(fusion=fusion).path, small_demo.split("test")
    sgb, standard, paper = (
        wb.Run(path, small_demo, intervention=name) for name in ("release", "standard", "paper")
    )
    assert not record_effect_logits(sgb, graphs, "nie").any()
    assert not record_effect_logits(sgb, graphs, "tie").any()
    np.testing.assert_array_equal(
        record_effect_logits(sgb, graphs, "te"), record_effect_logits(sgb, graphs, "tde")
    )
    np.testing.assert_array_equal(
        record_effect_logits(standard, graphs, "tde"),
        record_effect_logits(sgb, graphs, "tde"),
    )
    assert np.abs(record_effect_logits(standard, graphs, "nie")).mean() > 1e-3
    assert (
        np.abs(
            record_effect_logits(paper, graphs, "tde")
            - record_effect_logits(standard, graphs, "tde")
        ).max()
        > 1e-2
    )


@pytest.mark.parametrize("fill", ["mean", "zero"])
def test_paper_intervention_removes_all_object_information(tiny_run, small_demo, fill):
    run = wb.Run(tiny_run().path, small_demo, intervention="paper", fill=fill)
    image = small_demo.split("test")[0]
    other = replace(
        image, labels=image.labels[::-1].copy(), images=small_demo.split("test").images[1:2]
    )
    first, second = (next(run.record(graphs)).branches for graphs in (image, other))
    torch.testing.assert_close(first["wiped_context"], second["wiped_context"])
    assert not torch.allclose(first["context"], second["context"])


def test_vtranse_counterfactual_is_constant(tiny_run):
    run = tiny_run(task="sgcls", model="vtranse", fusion="sum", precision="fp32")
    branches = next(run.record(run.split())).branches
    for name in "wiped_context", "wiped_prior":
        torch.testing.assert_close(branches[name], branches[name][:1].expand_as(branches[name]))


@pytest.mark.parametrize("model", [*MODELS, "freq"])
def test_images_with_fewer_than_two_boxes_have_no_pairs(tiny_run, small_demo, model):
    run = tiny_run(task="sgcls", model=model, fusion="sum", precision="fp32")
    image_source = small_demo.split("test").images[0]
    for boxes in [], [[5, 5, 5, 5]]:
        (evidence,) = run.record(wb.SceneGraphs.single("a", boxes, photo=image_source))
        assert len(wb.Decision(run.effects[-1])(evidence).pairs) == 0
        assert len(evidence.objects.labels) == len(boxes)


def test_a_sigmoid_model_scores_its_effects_with_sigmoids(tiny_run):
    run = tiny_run(loss="csl")
    (evidence,) = run.record(run.split())
    best = compute_effect_logits(evidence, "tde")[:, 1:][:, ~evidence.untrained[1:]].max().sigmoid()
    assert wb.Decision("tde")(evidence).triplet_scores.max() == pytest.approx(best)
