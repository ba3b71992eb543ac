"""`PlainModel`, with the built-in heads and with heads of the user's."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import workbench as wb
from tests.support.builders import build_batch, record_effect_logits
from tests.support.settings import TINY_SETTINGS
from tests.support.untrained_models import TRAIN, build_untrained_model
from workbench.common import registry
from workbench.models.sampling import RandomPairSampler
from workbench.runs.training.initialization import initialize_new_model

PLAIN_SETTINGS = [
    *({"model": name, "fusion": "none"} for name in ("motifs", "vctree", "vtranse", "transformer")),
    {"model": "penet"},
]
for_each_head = pytest.mark.parametrize("settings", PLAIN_SETTINGS, ids=lambda x: x["model"])


class GeometryHead(wb.RelationHead):
    """Reads labels and geometry, and subtracts the mean logits of the image's pairs."""

    requires_union_features = False

    def __init__(self, settings, feature_width, class_count, predicate_count, *, weight=1.0):
        super().__init__(settings, feature_width, class_count, predicate_count)
        self.weight = weight
        self.layer = nn.Linear(self.pair_geometry_width, predicate_count)
        self.prior = wb.FrequencyPrior(class_count, predicate_count)

    def forward(self, objects, pair_indices, union_features):
        assert union_features is None
        logits = self.layer(self.compute_pair_geometry(objects, pair_indices))
        image_indices = objects.image_indices[pair_indices[:, 0]]
        is_same_image = (image_indices[:, None] == image_indices).float()
        logits = logits - is_same_image @ logits / is_same_image.sum(1, keepdim=True)
        prior = self.prior(objects.labels, pair_indices)
        return wb.HeadOutput(logits + prior, intermediates={"logits": logits})

    def compute_losses(self, output):
        return {"size": self.weight * output.intermediates["logits"].square().mean()}


@pytest.fixture
def _register_geometry_head(monkeypatch):
    monkeypatch.setattr(registry, "_user_components", {})
    wb.register_head("geometry")(GeometryHead)


def compute_logits(model, graphs, task="predcls"):
    return model(build_batch(model.source, graphs, task)).branch_logits["prior"]


@for_each_head
def test_logits_do_not_depend_on_the_batch_or_the_chunks(settings):
    model, _, _ = build_untrained_model(**settings)
    single_box = wb.SceneGraphs.single("one", [[0, 0, 5, 5]], [1])
    images = wb.SceneGraphs.concat([TRAIN[:2], wb.SceneGraphs.single("none"), single_box, TRAIN[2]])
    expected = torch.cat([compute_logits(model, image) for image in images])
    model.source.pairs_per_pass = 7
    actual = compute_logits(model, images)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    actual.sum().backward()
    assert all(x.grad.isfinite().all() for x in model.parameters() if x.grad is not None)


@for_each_head
def test_sgcls_trains_every_parameter_except_the_counted_prior(small_demo, settings):
    model = initialize_new_model(small_demo, TINY_SETTINGS | settings | {"task": "sgcls"}).model
    batch = build_batch(model.source, small_demo.split("train")[:4], "sgcls")
    output = model(batch, pair_sampler=RandomPairSampler(False, 32))
    terms = model.compute_losses(output, nn.CrossEntropyLoss())
    assert ("tree" in terms) == (settings["model"] == "vctree")
    sum(terms.values()).backward()
    constant_names = {name for name, x in model.head.named_parameters() if x.grad is None}
    assert constant_names == (set() if settings["model"] == "penet" else {"prior.table"})


def test_a_plain_run_has_no_effects(tiny_run):
    run = tiny_run(fusion="none", features="layout")
    assert run.effects == ("none",)
    assert run.model_name == "motifs-none"
    assert run.evaluate()["R@100"] > 0
    with pytest.raises(wb.WorkbenchError, match="causal"):
        run.evaluate(wb.Decision("tde"))


@pytest.mark.parametrize(
    ("frequency_bias", "expected"),
    [("trained", [1, 1]), ("inference", [0, 1]), (None, [0, 1]), ("off", [0, 0])],
)
def test_frequency_bias_selects_the_modes_that_add_the_prior(frequency_bias, expected):
    model, objects, pairs = build_untrained_model(
        fusion="none", plain={"frequency_bias": frequency_bias, "use_vision": False}
    )
    nn.init.zeros_(model.head.classifier.weight)
    counted = build_untrained_model(model="freq")[0].prior(objects.labels, pairs)
    for is_training, factor in zip((True, False), expected, strict=True):
        logits = model.head.train(is_training)(objects, pairs, None).predicate_logits
        torch.testing.assert_close(logits, factor * counted)


@pytest.mark.usefixtures("_register_geometry_head")
def test_a_user_head_trains_and_cannot_read_the_labels_in_sgcls(small_demo, tmp_path):
    settings = TINY_SETTINGS | {"model": "geometry", "task": "sgcls", "geometry.weight": 0.5}
    run = wb.train(small_demo, tmp_path, **settings)
    assert run.model.head.weight == 0.5
    assert {"loss/size", "loss/predicates", "loss/classifier"} <= run.history[-1].keys()
    assert "loss/objects" not in run.history[-1]
    images = run.split()[:4]
    expected = record_effect_logits(run, images, "none")
    run.model.source.pairs_per_pass = 3  # the head still receives all pairs
    relabeled = replace(images, labels=np.ones_like(images.labels))
    np.testing.assert_array_equal(record_effect_logits(run, relabeled, "none"), expected)


@pytest.mark.usefixtures("_register_geometry_head")
@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("forward", torch.zeros(3), "must return a HeadOutput; got Tensor"),
        ("forward", wb.HeadOutput(torch.zeros(3)), r"predicate_logits.*predicates=4.*\(3,\)"),
        ("compute_losses", torch.zeros(()), "must return a dict"),
        ("compute_losses", {"predicates": torch.zeros(())}, "keys are none of"),
        ("compute_losses", {"size": torch.zeros(2)}, "'size', must return one number"),
    ],
)
def test_an_invalid_result_of_a_head_is_reported(method, result, message):
    model, _, _ = build_untrained_model(model="geometry")
    setattr(model.head, method, lambda *_: result)
    batch, sampler = build_batch(model.source, TRAIN[:4]), RandomPairSampler(False, 32)
    with pytest.raises(wb.WorkbenchError, match=f"The head 'geometry'.*{message}"):
        model.compute_losses(model(batch, pair_sampler=sampler), nn.CrossEntropyLoss())
