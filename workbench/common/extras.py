"""Imports of optional dependencies."""

import importlib
from types import ModuleType

from workbench.common.errors import WorkbenchError


def import_extra(module_name: str, extra_name: str) -> ModuleType:
    """Import a module that the optional extra `extra_name` installs.

    Raises:
        WorkbenchError: If the module is not installed. The message gives the install command.
    """
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise WorkbenchError(
            f"The module {error.name!r} is not installed. Install the {extra_name!r} extra: in a "
            f'checkout of the project, run `pip install ".[{extra_name}]"`.'
        ) from error
