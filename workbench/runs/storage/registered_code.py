"""Matching stored runs to registered code, whose fingerprint depends on the Python version."""

import logging
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from workbench.common import registry
from workbench.common.files import read_json, write_json
from workbench.common.settings import MODULE_KINDS, DetectorSettings, OwnCode, Settings
from workbench.runs.storage.metadata import METADATA_FILENAME


def match_settings(
    stored: Settings | DetectorSettings, requested: Settings | DetectorSettings
) -> bool:
    """Return whether the settings are equal, and the registered code is not known to be edited."""
    is_equal = stored.model_dump(exclude={"own"}) == requested.model_dump(exclude={"own"})
    stored_code, requested_code = getattr(stored, "own", ()), getattr(requested, "own", ())
    # A name alone does not tell a user's component from the built-in one that it shadows.
    is_equal &= [(x.kind, x.name) for x in stored_code] == [
        (x.kind, x.name) for x in requested_code
    ]
    return is_equal and not any(code.has_changed for code in stored_code)


def list_inference_code(settings: Settings) -> list[OwnCode]:
    """List the registered code that a trained model runs in its task."""
    kinds = (*MODULE_KINDS, "detector") if settings.task == "sgdet" else MODULE_KINDS
    return [code for code in settings.own if code.kind in kinds]


def list_unverified_code(settings: Settings | DetectorSettings) -> list[OwnCode]:
    """List the registered code of a 0.2.0 run that this Python version cannot compare."""
    stored_code = getattr(settings, "own", ())
    return [
        code
        for code in stored_code
        if code.fingerprint
        and not code.portable
        and code.fingerprint != registry.get_user_component(code.kind, code.name).fingerprint
    ]


def adopt_registered_code(directory: Path, settings: Settings | DetectorSettings) -> None:
    """Record the registered code as that of a 0.2.0 run, so that later edits are detected."""
    if not (unverified := [code.name for code in list_unverified_code(settings)]):
        return
    logging.getLogger("workbench").warning(
        "Reusing %s, which version 0.2.0 trained, for the registered code %s.",
        directory,
        ", ".join(unverified),
    )
    content = read_json(directory / METADATA_FILENAME, dict[str, Any])
    for code in content["settings"]["own"]:
        code["portable"] = asdict(
            registry.get_user_component(code["kind"], code["name"]).portable_fingerprint
        )
    with suppress(OSError):  # a read-only run is still usable
        write_json(directory / METADATA_FILENAME, content)
