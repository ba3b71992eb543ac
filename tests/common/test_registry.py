"""`Registry`: built-in entries, and user components."""

import pytest

import workbench as wb
from workbench.common import registry
from workbench.common.registry import Registry, UserComponent


@pytest.fixture(autouse=True)
def _isolate_user_components(monkeypatch):
    monkeypatch.setattr(registry, "_user_components", {})


def test_builtin_entries_are_listed_in_order_and_found_in_any_case():
    readers = Registry("format", {"vrd": int})
    assert readers.register_entry("COCO", priority=2)(str) is str
    assert readers.list_names() == ["vrd", "COCO"]
    assert readers.get_entry("coco") is str
    assert readers.get_metadata("COCO") == {"priority": 2}
    assert readers.compute_fingerprint("vrd") == ""


def test_an_unknown_or_repeated_name_is_rejected():
    readers = Registry("format", {"vrd": int, "coco": str})
    with pytest.raises(wb.WorkbenchError, match=r"format 'gqa'.*vrd, coco\."):
        readers.get_entry("gqa")
    with pytest.raises(ValueError, match="'vrd' is already registered"):
        readers.register_entry("vrd")(float)


def test_user_components_of_the_same_kind_follow_the_builtin_entries():
    rules = Registry("rule", {"none": None}, adapt=lambda component: component.implementation)
    registry.add_user_component(UserComponent("rule", "Custom", abs))
    registry.add_user_component(UserComponent("loss", "other", abs))
    assert rules.list_names() == ["none", "Custom"]
    assert rules.get_entry("custom") is abs
    with pytest.raises(wb.WorkbenchError, match=r"'other' is not registered.*none, Custom\."):
        rules.get_entry("other")

    fingerprint = rules.compute_fingerprint("Custom")
    registry.add_user_component(UserComponent("rule", "Custom", round))
    assert rules.compute_fingerprint("Custom") not in ("", fingerprint)
