"""YAML files of settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from workbench.common.errors import WorkbenchError
from workbench.common.parameters import DecimalLoader


class _ConfigLoader(DecimalLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Reject a repeated key, of which YAML would keep only the last value."""
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark
                )
        return super().construct_mapping(node, deep)


class _ConfigDumper(yaml.SafeDumper):
    """Also quotes the strings that only `DecimalLoader` would read as another type."""

    yaml_implicit_resolvers = (
        yaml.SafeDumper.yaml_implicit_resolvers | DecimalLoader.yaml_implicit_resolvers
    )


def read_config_file(path: Path) -> dict[str, Any]:
    """Read a YAML or JSON mapping of settings. As with `--set`, `none` means None.

    Raises:
        WorkbenchError: If the file is unreadable, or does not contain a mapping.
    """
    try:
        with path.open("rb") as file:  # the parser detects a byte order mark
            content = yaml.load(file, _ConfigLoader)
    except OSError as error:
        raise WorkbenchError(f"Cannot read config={path}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise WorkbenchError(f"Cannot read config={path} as YAML: {cause}") from None
    if not isinstance(content, dict | None):
        raise WorkbenchError(
            f"config={path} must have lines such as `epochs: 4`; got a {type(content).__name__}."
        )
    return {
        str(name).replace("-", "_"): None if value == "none" else value
        for name, value in (content or {}).items()
    }


def format_config(values: Mapping[str, Any]) -> str:
    """Return JSON `values` as the YAML text that `read_config_file` reads."""
    return yaml.dump(dict(values), Dumper=_ConfigDumper, sort_keys=False, allow_unicode=True)
