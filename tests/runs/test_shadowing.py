"""User components that have the name of a built-in one."""

import json

import pytest
import torch

import workbench as wb
from tests.support.builders import generate_dataset
from tests.support.settings import TINY_SETTINGS
from workbench.common import registry
from workbench.common.component_names import BUILTIN_NAMES, DISPLAY_NAMES, RESERVED_NAMES
from workbench.models.contexts.adapter import RegisteredContext
from workbench.models.contexts.transformer import TransformerContext
from workbench.models.losses import LOSSES, build_predicate_loss
from workbench.runs.grid.methods import METHODS
from workbench.runs.training.initialization import resolve_settings
from workbench.runs.training.location import resolve_run_location

QUICK_SETTINGS = TINY_SETTINGS | {"steps": 1, "epochs": None, "word_vectors": None}
LATER_NAMES = sorted(
    {*(name for names in BUILTIN_NAMES.values() for name in names), "plain", "balanced"}
    - RESERVED_NAMES
)


class LinearContext(torch.nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)

    def forward(self, boxes, present):
        return super().forward(boxes)


def compute_constant_loss(logits, targets, counts, *, value=7.0):
    return logits.sum() * 0 + value


@pytest.fixture(autouse=True)
def _clear_registry(monkeypatch):
    monkeypatch.setattr(registry, "_user_components", {})


@pytest.mark.parametrize("name", LATER_NAMES)
def test_a_user_component_takes_precedence(name):
    wb.register_context(name)(LinearContext)
    settings = wb.Settings.create(model=name)
    assert (settings.model, [code.kind for code in settings.own]) == (name, ["context"])
    assert wb.Settings.create(**settings.to_dict()) == settings

    wb.register_loss(name)(compute_constant_loss)
    settings = wb.Settings.create(loss=name, **{f"{name}.value": 3})
    loss = build_predicate_loss(settings.qualified_loss, torch.ones(2), settings.hyperparameters)
    assert loss(torch.zeros(1, 2), torch.zeros(1, dtype=torch.int64)) == 3
    assert settings.training_label.lower() not in map(str.lower, METHODS)


def test_each_later_method_label_is_known_to_shadowing():
    names = {part.lower().replace("-", "_") for label in METHODS for part in label.split("+")}
    assert names - {"x2y_tr"} <= {*RESERVED_NAMES, *DISPLAY_NAMES}
    assert {*LOSSES.builtin_entries} <= {*RESERVED_NAMES, *DISPLAY_NAMES}


def test_a_stored_run_keeps_its_component(tmp_path):
    study = wb.Study(generate_dataset(), out=tmp_path, settings=QUICK_SETTINGS)
    builtin = study.run(model="transformer")
    wb.register_context("transformer")(LinearContext)
    user = study.run(model="transformer")
    assert isinstance(user.model.context, RegisteredContext)
    assert (builtin.model_name, user.model_name) == ("transformer", "user.transformer")
    assert isinstance(wb.Run(builtin.path, study.dataset).model.context, TransformerContext)
    assert study.run(model="builtin.transformer").path == builtin.path != user.path
    assert wb.Settings.create(**builtin.settings.to_dict()) == builtin.settings
    with pytest.raises(wb.WorkbenchError, match=r"began with model=builtin\.transformer"):
        wb.train(study.dataset, builtin.path, resume=True, model="transformer")

    # Version 0.2.0 stored the plain name, without a portable fingerprint.
    content = json.loads((user.path / "run.json").read_text())
    assert content["settings"]["model"] == "transformer"
    del content["settings"]["own"][0]["portable"]
    (user.path / "run.json").write_text(json.dumps(content))
    assert isinstance(wb.Run(user.path, study.dataset).model.context, RegisteredContext)

    registry._user_components.clear()
    assert study.run(model="transformer").path == builtin.path
    with pytest.raises(wb.WorkbenchError, match="context 'transformer' is not registered"):
        wb.Run(user.path, study.dataset)
    with pytest.raises(wb.WorkbenchError, match="register_context"):
        wb.train(study.dataset, tmp_path / "tuned", init=user.path)


def test_defaults_and_presets_refer_to_the_builtin_model():
    for name in "penet", "pair_mlp":
        wb.register_context(name)(LinearContext)
    dataset = generate_dataset()
    overrides = {"preset": "paper", "features": "layout"}
    assert resolve_settings(dataset, overrides | {"model": "penet"}).steps == 50_000
    assert resolve_settings(dataset, overrides | {"model": "builtin.penet"}).steps == 60_000
    assert not wb.Settings.create(preset="balanced").own


def test_the_grid_has_a_row_for_each_component(tmp_path):
    wb.register_context("Transformer")(LinearContext)
    wb.register_loss("IETrans")(compute_constant_loss)
    study = wb.Study(generate_dataset(), out=tmp_path, settings=QUICK_SETTINGS)
    for model, method, expected_row, expected_kinds in [
        ("transformer", "ietrans", ("user.Transformer", "user.IETrans"), ["context", "loss"]),
        ("builtin.transformer", "baseline", ("transformer", "baseline"), []),
    ]:
        [job] = wb.Grid(study, "predcls", model, "sum", method).jobs
        assert {(cell.model, cell.method) for cell in job.cells} == {expected_row}
        settings = wb.Settings.create(**job.training_settings)
        assert [code.kind for code in settings.own] == expected_kinds


def test_the_hyperparameters_of_a_shadowed_reader_are_the_users():
    readers = registry.Registry(
        "reader", {"table": lambda: "built in"}, registry.UserComponent.bind_implementation
    )
    registry.add_user_component(registry.UserComponent("reader", "table", lambda *, size=1: size))
    results = [readers.bind_entry(name, {"table": {"size": 2}})() for name in readers]
    assert results == ["built in", 2]


def test_further_seeds_keep_the_settings_of_a_study_from_before_auxiliary_tau(tmp_path):
    dataset, overrides = generate_dataset(), QUICK_SETTINGS | {"features": "layout"}
    assert resolve_settings(dataset, overrides).auxiliary_tau
    wb.train_once(dataset, tmp_path, **overrides | {"auxiliary_tau": None})
    location = resolve_run_location(dataset, tmp_path, overrides | {"seed": 1})
    assert resolve_settings(dataset, location.training_settings).auxiliary_tau is None
