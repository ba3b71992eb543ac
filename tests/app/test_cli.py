"""The entry point: the list of commands, and the start-up cost of `--help`."""

import re
import subprocess
import sys


def test_help_lists_the_commands_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "workbench", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300)
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "workbench.app.cli" in imported_modules
    assert "torch" not in imported_modules
    command_list = result.stdout.partition("Commands:")[2]
    assert re.findall(r"^  (\S+)", command_list, re.MULTILINE) == [
        "predict",
        "calibrate",
        "export",
        "train",
        "train-detector",
        "settings",
        "import",
        "evaluate",
        "compare",
        "qualitative",
        "search",
        "evaluate-retrieval",
        "stats",
        "convert",
        "reproduce",
        "sweep",
        "lab",
        "bench",
    ]
