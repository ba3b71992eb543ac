"""The logit-adjusted auxiliary loss of the visual branch, and its default."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import workbench as wb
from tests.support.builders import build_batch
from tests.support.untrained_models import DATA, TRAIN, build_untrained_model
from workbench.models.sampling import PairSampler
from workbench.runs.training.initialization import resolve_settings


def test_only_the_visual_loss_gets_the_log_prior():
    model, _, _ = build_untrained_model(auxiliary_tau=0.5)
    model.update_label_statistics(TRAIN)
    output = model(build_batch(model.source, TRAIN[:4]), pair_sampler=PairSampler(model.settings))
    terms = model.compute_losses(output, torch.nn.CrossEntropyLoss())
    counts = np.bincount(TRAIN.relations[:, 2])[1:]
    offsets = torch.tensor([0, *(0.5 * np.log(counts * counts.sum() / (counts @ counts)))])
    logits, targets = output.branch_logits, output.predicate_targets
    visual_logits = logits["visual"] + offsets.to(logits["visual"])
    torch.testing.assert_close(terms["visual"], F.cross_entropy(visual_logits, targets))
    torch.testing.assert_close(terms["context"], F.cross_entropy(logits["context"], targets))
    torch.testing.assert_close(terms["predicates"], F.cross_entropy(sum(logits.values()), targets))
    assert "visual_offsets" not in model.state_dict()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, 0.5),
        ({"loss": "csl"}, 0.5),
        ({"auxiliary_tau": 0}, 0),
        ({"loss": "reweight"}, None),
        ({"fusion": "gate"}, None),
        ({"model": "imp"}, None),
        ({"features": "frozen"}, None),
    ],
)
def test_the_default_applies_to_summed_branches_on_layout_features(overrides, expected):
    assert resolve_settings(DATA, overrides).auxiliary_tau == expected


def test_a_run_that_was_stored_without_the_setting_is_reused(tmp_path):
    settings = {"steps": 1, "word_vectors": None, "pair_width": 8}
    ablation = wb.train_once(DATA, tmp_path, auxiliary_tau=0, **settings)
    stored = wb.train_once(DATA, tmp_path, auxiliary_tau=None, **settings)
    assert "auxiliary_tau" not in (stored.path / "run.json").read_text()
    assert ablation.path != wb.train_once(DATA, tmp_path, **settings).path == stored.path
