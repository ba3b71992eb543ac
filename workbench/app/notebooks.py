"""Lookup of the notebooks that ship with the package."""

from pathlib import Path

from workbench.common.errors import resolve_choice


def list_shipped_notebooks() -> dict[str, Path]:
    """Return the path of each shipped notebook by its name without the numeric prefix."""
    package_directory = Path(__file__).parents[1]
    # A wheel has them inside the package, and a checkout has them beside it.
    paths = sorted(package_directory.glob("notebooks/*.ipynb"))
    paths = paths or sorted(package_directory.parent.glob("notebooks/*.ipynb"))
    return {path.stem.partition("-")[2]: path for path in paths}


def find_notebook(name: str) -> Path:
    """Resolve the path of an .ipynb file, or the name of a shipped notebook.

    Raises:
        WorkbenchError: If `name` is neither. The message lists the shipped notebooks.
    """
    if name.endswith(".ipynb") and Path(name).is_file():
        return Path(name)
    shipped = list_shipped_notebooks()
    short_name = name.removesuffix(".ipynb").lstrip("0123456789-")
    return shipped[resolve_choice("notebook", short_name, shipped)]
