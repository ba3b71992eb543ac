"""The registries of models, context encoders, losses and feature extractors."""

import pytest

import workbench as wb
from workbench.common.component_names import BUILTIN_NAMES
from workbench.common.devices import CPU
from workbench.features.registry import FEATURE_EXTRACTORS, ExtractorConfig
from workbench.models.contexts.registry import CONTEXT_ENCODERS
from workbench.models.heads.registry import HEADS
from workbench.models.losses import LOSSES
from workbench.models.registry import MODELS, build_relation_model


def test_settings_accept_exactly_the_registered_names():
    registries = CONTEXT_ENCODERS, HEADS, MODELS
    model_names = tuple(name for registry in registries for name in registry.builtin_entries)
    assert model_names == BUILTIN_NAMES["model"]
    assert tuple(LOSSES.builtin_entries) == BUILTIN_NAMES["loss"]
    assert set(FEATURE_EXTRACTORS.builtin_entries) == set(BUILTIN_NAMES["features"])


@pytest.mark.parametrize(("features", "key"), [("frozen", "channels"), ("paper", "shape")])
def test_missing_extractor_size_is_reported(features, key):
    config = ExtractorConfig(wb.Settings.create(features=features), 4, CPU)
    with pytest.raises(wb.WorkbenchError, match=f"features='{features}' requires the key '{key}'"):
        build_relation_model(config, 4)
