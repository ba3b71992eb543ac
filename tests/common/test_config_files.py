"""YAML files of settings."""

import pytest

import workbench as wb
from workbench.app.commands.options import parse_settings
from workbench.runs.training.config import merge_config

CONFIG_TEXT = """# a comment
learning-rate: 1e-3
word_vectors: none
fusion: none
loss: Focal
focal: {gamma: 1, alpha: 0.5}
transforms: [ietrans]
ietrans.teacher: none
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_equals_the_same_assignments(tmp_path, encoding):
    path = tmp_path / "settings.yaml"
    path.write_text(CONFIG_TEXT, encoding, newline="\r\n")
    assignments = "learning_rate=0.001 word_vectors=none fusion=none loss=focal transforms=ietrans"
    expected = parse_settings([*assignments.split(), "focal.gamma=3", "focal.alpha=0.5"])
    for overrides in {"focal": {"gamma": 3}}, {"hyperparameters": {"focal": {"gamma": 3}}}:
        settings = wb.Settings.create(**merge_config(path, overrides))
        assert settings == wb.Settings.create(**expected)
    assert (settings.fusion, settings.word_vectors) == ("none", None)


@pytest.mark.parametrize(
    "overrides",
    [
        {"backbone": "1e3", "word_vectors": "0017", "learning_rate": 1e-9, "fusion": "none"},
        {"preset": "paper", "model": "penet", "transforms": "ietrans", "ietrans.internal": 0.5},
        {"preset": "paper", "steps": None, "epochs": 1, "skip_missing_photos": True},
    ],
)
def test_saved_settings_are_read_back_equal(tmp_path, overrides):
    settings = wb.Settings.create(**overrides)
    settings.save(tmp_path / "settings.yaml")
    assert repr(wb.Settings.create(**merge_config(tmp_path / "settings.yaml", {}))) == repr(
        settings
    )


def test_saving_keeps_a_file_of_the_user(tmp_path):
    path = tmp_path / "settings.yaml"
    path.write_text(CONFIG_TEXT)
    with pytest.raises(wb.WorkbenchError, match=r"settings\.yaml"):
        wb.Settings.create().save(path)
    assert path.read_text() == CONFIG_TEXT


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "Cannot read config=.*No such file"),
        ("epochs: 1\nseed: 2\nepochs: 3", "'epochs' is repeated.*line 3"),
        ("epochs: [1", "as YAML.*line 1"),
        ("- epochs", "got a list"),
        ("epochs: !!python/object:os.PathLike {}", "as YAML"),
        ("epoch: 1", "Did you mean 'epochs'"),
        ("out: elsewhere", "'out'"),
        ("processes: 2", "'processes'"),
        ("hyperparameters: [1]", "must map component names"),
    ],
)
def test_an_invalid_file_names_the_cause(tmp_path, text, message):
    path = tmp_path / "settings.yaml"
    if text:
        path.write_text(text)
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.train("demo", tmp_path / "run", config=path)
