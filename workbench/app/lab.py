"""`workbench lab`: copying the shipped notebooks, and launching JupyterLab on the copies."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

from workbench.app.notebooks import list_shipped_notebooks
from workbench.common.errors import WorkbenchError, format_list
from workbench.common.files import write_atomically


def copy_notebooks(directory: Path) -> str:
    """Copy the shipped notebooks that `directory` lacks, and return a summary message."""
    if directory.is_file():
        raise WorkbenchError(f"{directory} is a file. Specify a directory for the notebooks.")
    copied_count = 0
    modified_names = []
    for notebook in list_shipped_notebooks().values():
        target = directory / notebook.name
        if not target.exists():
            with write_atomically(target) as temporary_path:
                shutil.copyfile(notebook, temporary_path)
            copied_count += 1
        elif target.read_bytes() != notebook.read_bytes():
            modified_names.append(notebook.name)
    if copied_count:
        noun = "notebook" if copied_count == 1 else "notebooks"
        message = f"Copied {copied_count} {noun} to {directory}."
    else:
        message = f"The notebooks are in {directory}."
    if modified_names:
        message += (
            f" Kept your {format_list(modified_names)}. For a fresh copy of one, rename or "
            "delete it."
        )
    return message


def launch_jupyterlab(directory: Path, options: list[str]) -> None:
    """Run JupyterLab in `directory`, with `options` as its command-line arguments.

    This environment's kernel and commands take precedence, whether or not it is activated.
    """
    from jupyterlab.labapp import LabApp

    _prepend_search_path("JUPYTER_PATH", os.path.join(sys.prefix, "share", "jupyter"))
    _prepend_search_path("PATH", sysconfig.get_path("scripts"))
    LabApp.launch_instance([str(directory), *options])


def _prepend_search_path(variable: str, directory: str) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [directory, os.environ.get(variable)]))
