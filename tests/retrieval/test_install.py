"""The download of spaCy's pipeline."""

import subprocess
import sys

import pytest

import workbench as wb
from workbench.retrieval import install, parser


def test_missing_pipeline_prints_instructions_without_failing(monkeypatch, capsys):
    commands = []

    def raise_timeout(command, timeout, **_):
        commands.append(command)
        raise subprocess.TimeoutExpired(command, timeout)

    monkeypatch.setattr(install, "is_pipeline_installed", lambda: False)
    monkeypatch.setattr(install.subprocess, "run", raise_timeout)
    install.main()
    assert [command[1] for command in commands] == ["-c"]  # no download after the probe
    assert "python -m workbench.retrieval.install" in capsys.readouterr().err
    with pytest.raises(wb.WorkbenchError, match="spacy-model-en_core_web_sm"):
        parser.load_pipeline.__wrapped__()


def test_pipeline_download_targets_this_interpreter(monkeypatch):
    calls = []
    monkeypatch.setattr(subprocess, "run", lambda command, **options: calls.append(options))
    install.download_pipeline()
    assert calls[-1]["env"]["UV_PYTHON"] == sys.executable
