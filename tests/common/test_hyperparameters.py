"""Typed hyper-parameters in `Settings`."""

from pathlib import Path
from typing import Annotated, Literal

import pytest
import torch
from pydantic import Field

import workbench as wb
from workbench.common import registry
from workbench.common.component_names import BUILTIN_NAMES, COMPONENT_KINDS
from workbench.models.losses import build_predicate_loss, compute_focal_loss


def compute_typed_loss(
    logits,
    targets,
    counts,
    *,
    scale: Annotated[float, Field(gt=0)] = 1.0,
    widths: tuple[int, ...] = (1,),
    mode: Literal["none", "mean"] = "mean",
    limit: int | None = 3,
    table: Path | None = None,
    title: str = "",
    enabled=True,
    untyped=None,
):
    return logits.sum() * scale


@pytest.fixture(autouse=True)
def _register_loss(monkeypatch):
    monkeypatch.setattr(registry, "_user_components", {})
    wb.register_loss("Typed")(compute_typed_loss)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("scale", "1e-3", 0.001),
        ("scale", 2, 2.0),
        ("widths", "4,8", [4, 8]),
        ("widths", "[4, 8]", [4, 8]),
        ("widths", "4", [4]),
        ("mode", None, "none"),
        ("limit", None, None),
        ("table", "weights.csv", str(Path("weights.csv").resolve())),
        ("title", "007", "007"),
        ("enabled", "false", False),
        ("untyped", "0.5", 0.5),
    ],
)
def test_values_are_converted_to_their_types(name, value, expected):
    settings = wb.Settings.create(loss="typed", **{f"typed.{name}": value})
    assert repr(settings.hyperparameters) == repr({"Typed": {name: expected}})
    assert wb.Settings.create(**settings.model_dump(mode="json")) == settings


def test_all_spellings_have_one_identity_and_defaults_are_omitted():
    spellings = [
        {"focal.gamma": "1", "focal.alpha": 0.25},
        {"focal": {"gamma": 1.0}},
        {"hyperparameters": {"focal": {"gamma": 1}, "typed": {"scale": 2}}},
        {"hyperparameters": {"focal": {"gamma": 5}}, "focal.gamma": 1},
    ]
    (settings,) = {wb.Settings.create(loss="focal", **spelling) for spelling in spellings}
    default = wb.Settings.create(loss="focal")
    assert repr(settings) != repr(default)
    assert repr(wb.Settings.create(loss="focal", focal={"gamma": 2})) == repr(default)
    assert "hyperparameters" not in default.model_dump()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"typed.scale": 0}, r"'Typed.scale': Input should be greater than 0; got 0"),
        ({"typed.scale": "inf"}, "finite"),
        ({"typed.limit": 1.5}, "'Typed.limit'.*integer"),
        ({"typed.title": None}, "'Typed.title'.*string"),
        ({"typed.untyped": object()}, "cannot be stored as JSON"),
        ({"typed.scael": 1}, "Did you mean 'Typed.scale'"),
        ({"focal.gamma": 1}, "'focal', which no setting selects"),
        ({"hyperparameters": {"tpyed": {"scale": 1}}}, "'tpyed', which no setting selects"),
        ({"loss": "ce", "ce.scale": 1}, "'ce' has no hyper-parameters"),
        ({"transforms": "typed"}, "Unknown transforms 'typed'.*register_transform"),
    ],
)
def test_invalid_values_are_rejected(overrides, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.Settings.create(**{"loss": "typed"} | overrides)


def test_values_reach_builtin_and_registered_components():
    logits, targets, counts = torch.tensor([[0.0, 1.0]]), torch.tensor([1]), torch.ones(2)
    values = {"focal": {"gamma": 0.5}, "Typed": {"scale": 3}}
    assert build_predicate_loss("Typed", counts, values)(logits, targets) == 3
    expected = compute_focal_loss(logits, targets, gamma=0.5)
    assert build_predicate_loss("focal", counts, values)(logits, targets) == expected


def test_stored_settings_open_without_their_code(monkeypatch):
    settings = wb.Settings.create(loss="typed", typed={"scale": 2})
    monkeypatch.setattr(registry, "_user_components", {})
    assert wb.Settings.create(**settings.model_dump()) == settings
    assert wb.Settings.create(**settings.model_dump() | {"loss": "ce"}) == wb.Settings.create()


def test_builtin_defaults_keep_the_meaning_of_stored_runs():
    """run.json omits a default. To change one for new runs, set it in `_select_defaults`."""
    transformer_sizes = "object_layers", "edge_layers", "key_width", "value_width", "inner_width"
    penet_weights = "margin_weight", "similarity_weight", "separation_weight"
    expected = {
        "transformer": dict.fromkeys(transformer_sizes) | {"head_count": 8, "dropout": 0.1},
        "penet": dict.fromkeys(penet_weights, 1)
        | {"dropout": 0.2, "margin": 1, "negative_count": 10, "separation": 7},
        "pair_mlp": {"dropout": 0.5, "geometry_dropout": 0.15},
        "plain": {"frequency_bias": None, "use_vision": True},
        "focal": {"gamma": 2, "alpha": 0.25},
        "class_balanced": {"beta": 0.99999},
        "ietrans": {"internal": 0.7, "external": 1, "frequent": 0.3, "teacher": None},
    }
    actual = {
        name: defaults
        for entries in map(registry.load_registry, registry.REGISTRY_PATHS)
        for name in entries.builtin_entries
        if (defaults := entries.build_schema(name).get_defaults())
    }
    assert actual == expected


@pytest.mark.parametrize(
    "field", ["transforms", "auxiliary_losses", "pair_sampler", "image_sampler"]
)
def test_settings_list_the_builtin_entries_of_each_registry(field):
    [kind] = COMPONENT_KINDS[field]
    assert tuple(registry.load_registry(kind).builtin_entries) == BUILTIN_NAMES[field]
