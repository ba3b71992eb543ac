"""The `config` argument of training: settings from a YAML file, a run or a `Settings`."""

from collections.abc import Mapping
from typing import Any

from workbench.common.config_files import read_config_file
from workbench.common.errors import WorkbenchError
from workbench.common.files import PathLike, resolve_path
from workbench.common.settings import Settings
from workbench.runs.storage.metadata import RunMetadata, read_metadata

Config = PathLike | Settings | Mapping[str, Any] | None


def read_run_metadata(run: PathLike) -> RunMetadata:
    """Read the run.json of a relation model, or raise a `WorkbenchError`."""
    metadata = read_metadata(resolve_path(run))
    if not isinstance(metadata, RunMetadata):
        raise WorkbenchError(f"{run} holds a detector and no relation model.")
    return metadata


def merge_config(config: Config, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of `config`, with `overrides` taking precedence."""
    if config is None:
        return dict(overrides)
    if not isinstance(config, Settings | Mapping):
        path = resolve_path(config)
        config = read_run_metadata(path).settings if path.is_dir() else read_config_file(path)
    values = config.to_dict() if isinstance(config, Settings) else config
    return Settings.merge_overrides(values, overrides)
