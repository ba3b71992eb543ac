"""`python -m workbench.retrieval.install` downloads spaCy's English pipeline (not on PyPI)."""

import os
import subprocess
import sys
from contextlib import suppress
from importlib import invalidate_caches
from importlib.util import find_spec

PIPELINE_NAME = "en_core_web_sm"
MISSING_PIPELINE_MESSAGE = (
    f"Sentence-to-graph retrieval needs spaCy's pipeline {PIPELINE_NAME}, which is not installed. "
    "Install it with `python -m workbench.retrieval.install`, which needs pip or uv and access to "
    f"spaCy's downloads, or from conda-forge as spacy-model-{PIPELINE_NAME}."
)
# spaCy's first request has no timeout, and would hang behind a firewall that drops packets.
CONNECTIVITY_CHECK = (
    "import requests, spacy; requests.head(spacy.about.__compatibility__, timeout=5)"
)


def is_pipeline_installed() -> bool:
    """Return whether this interpreter can import the pipeline."""
    invalidate_caches()
    return find_spec(PIPELINE_NAME) is not None


def download_pipeline() -> None:
    """Install the pipeline into this interpreter's environment, if spaCy's server is reachable."""
    # Without pip, spaCy runs `uv pip install`, which otherwise targets the activated environment.
    environment = os.environ | {"UV_PYTHON": sys.executable}
    with suppress(subprocess.SubprocessError):
        subprocess.run(
            [sys.executable, "-c", CONNECTIVITY_CHECK], capture_output=True, timeout=60, check=True
        )
        command = sys.executable, "-m", "spacy", "download", PIPELINE_NAME
        subprocess.run(command, env=environment, timeout=300, check=True)


def main() -> None:
    """Install the pipeline if it is missing. Failure only prints a warning, as it is optional."""
    if not is_pipeline_installed():
        download_pipeline()
    if not is_pipeline_installed():
        print(MISSING_PIPELINE_MESSAGE, "Everything else works without it.", file=sys.stderr)


if __name__ == "__main__":
    main()
