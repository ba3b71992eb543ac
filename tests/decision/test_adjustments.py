"""Logit adjustment, effect strength and foreground ranking."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import workbench as wb
from tests.support.evidence import generate_evidence
from workbench.decision.adjustments import adjust_logits_by_prior, rescale_by_foreground
from workbench.decision.effects import INTERVENED_X, OBSERVED, compute_effect_logits


def test_tau_of_one_removes_the_prior_and_keeps_the_background():
    counts = np.array([0, 90, 9, 1])
    logits = torch.tensor([[1.0, 0.9, 0.09, 0.01]]).log()
    adjusted = adjust_logits_by_prior(logits, counts, 1).softmax(1)
    np.testing.assert_allclose(adjusted[0], [1 / 2, 1 / 6, 1 / 6, 1 / 6], rtol=1e-5)


def test_knee_balances_recall_and_mean_recall():
    counts, logits = np.array([0, 80, 15, 4, 1]), torch.zeros(1, 5)
    gains = adjust_logits_by_prior(logits, counts, 1, knee=2).exp()[0, 1:]
    utility = 1 / 100 + 2 / (4 * counts[1:])  # of one hit, to R + 2 mR
    np.testing.assert_allclose(gains / gains[0], utility / utility[0], rtol=1e-5)


@pytest.mark.parametrize(
    ("knee", "expected"),
    [(None, [1 / 89, 1 / 18, 1 / 10]), (2, [1 + 60 / 89, 1 + 60 / 18, 1 + 60 / 10])],
)
def test_smoothing_adds_a_pseudocount_to_each_predicate(knee, expected):
    counts = np.array([0, 80, 9, 1])  # the mean is 30
    gains = adjust_logits_by_prior(torch.zeros(1, 4), counts, 1, knee, smoothing=9).exp()[0, 1:]
    np.testing.assert_allclose(gains / gains[0], np.divide(expected, expected[0]), rtol=1e-5)
    assert gains.numpy() @ counts[1:] == pytest.approx(counts.sum())


def test_smoothing_enters_the_name_and_the_storage_key_only_when_it_is_set():
    fields = "effect='none', nrf=None, top=None, tau=1, knee=None, strength=1, foreground=0"
    plain, smoothed = wb.Decision(tau=1), wb.Decision(tau=1, smoothing=5)
    assert (repr(plain), plain.format_name()) == (f"Decision({fields})", "LA(1)")
    assert repr(smoothed) == f"Decision({fields}, smoothing=5)"
    assert smoothed.format_name() == "LA(1)+smoothing(5)"


def test_smoothing_reduces_the_predictions_of_a_rare_predicate():
    evidence = replace(generate_evidence(3, "sum"), counts=np.array([0, 900, 900, 900, 1]))
    plain, smoothed = (
        (wb.Decision(tau=1, smoothing=value)(evidence).graphs.relations[:, 2] == 4).sum()
        for value in (0, 100)
    )
    assert smoothed < plain


def test_logit_adjustment_never_selects_an_untrained_predicate():
    evidence = generate_evidence(3, "sum")
    evidence = replace(evidence, untrained=np.arange(5) == 4, counts=np.array([0, 900, 90, 9, 0]))
    predicted = wb.Decision("tde", tau=2, foreground=1)(evidence).graphs.relations[:, 2]
    assert len(predicted)
    assert 4 not in predicted


@pytest.mark.parametrize("fusion", ["sum", "gate"])
def test_strength_interpolates_from_the_factual_outcome_to_the_effect(fusion):
    evidence = generate_evidence(3, fusion)
    none, half, full = (
        compute_effect_logits(evidence, "tde", strength) for strength in (0, 0.5, 1)
    )
    torch.testing.assert_close(none, evidence.outcome(*OBSERVED))
    torch.testing.assert_close(full, none - evidence.outcome(*INTERVENED_X))
    torch.testing.assert_close(half, (none + full) / 2)


@pytest.mark.parametrize("effect", ["none", "tde", "nie"])
def test_foreground_changes_the_ranking_but_not_the_predicates(effect):
    evidence = generate_evidence(3, "sum")
    baseline, ranked = (
        wb.Decision(effect, foreground=weight).score_pairs(evidence) for weight in (0, 1)
    )
    before, after = baseline.predicate_scores[:, 1:], ranked.predicate_scores[:, 1:]
    np.testing.assert_array_equal(before.argmax(1), after.argmax(1))
    np.testing.assert_allclose(after.max(1), 1 - evidence.factual().softmax(1)[:, 0], atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tau": -1}, "0 to 4"),
        ({"smoothing": -1}, "smoothing must be from 0 to 100"),
        ({"foreground": np.nan}, "0 to 1"),
        ({"strength": 0.5}, "tde, te"),
    ],
)
def test_invalid_decision_is_rejected(options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.Decision(**options)


def test_half_the_foreground_weight_gives_the_geometric_mean():
    scores = rescale_by_foreground(np.array([[0.8, 0.16, 0.04]]), np.array([0.36]), 0.5)
    np.testing.assert_allclose(scores, [[0.36, 0.32, 0.08]], rtol=1e-6)  # 0.32² = 0.16 × 0.64
