"""Recipe files, which store a dataset's path and read options, and replace it in any command."""

import os
from pathlib import Path
from typing import Any, Self

from workbench.common.errors import WorkbenchError
from workbench.common.files import read_json, resolve_path, write_json
from workbench.data.constants import RECIPE_SUFFIX
from workbench.data.readers.base import ReadOptions

MAX_RECIPE_BYTES = 1 << 16


def is_recipe_name(name: str) -> bool:
    """Return whether a file name has the suffix of a recipe."""
    return name.lower().endswith(RECIPE_SUFFIX)


def check_recipe_name(path: Path | None) -> None:
    """Raise a WorkbenchError if a file that was passed as data is a recipe without the suffix."""
    if path is None or path.stat().st_size > MAX_RECIPE_BYTES:
        return
    try:
        content = read_json(path, dict[str, Any])
    except WorkbenchError:
        return  # The reader of its format reports the cause.
    if isinstance(content.get("data"), str) and "annotations" not in content:
        raise WorkbenchError(
            f"{path} contains a recipe, and the name of a recipe ends in {RECIPE_SUFFIX}. "
            f"Rename it to NAME{RECIPE_SUFFIX}."
        )


class Recipe(ReadOptions):
    """The arguments of `load_dataset`. In the file, both paths are relative to its directory.

    Attributes:
        data: The dataset's directory or file.
        images: The directory of the image files, if it is not the dataset's.
    """

    data: Path
    images: Path | None = None

    @property
    def options(self) -> dict[str, Any]:
        """The read options that differ from their defaults."""
        return self.model_dump(exclude={"data", "images"}, exclude_defaults=True)

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Read a recipe file and make its paths absolute. Any other path gives a default recipe.

        Raises:
            WorkbenchError: The file is invalid, or names a missing path or another recipe.
        """
        if not is_recipe_name(path.name):
            return cls(data=path)
        recipe = read_json(path, cls)
        absolute_paths = {}
        for key, stored_path in recipe._get_paths().items():
            target_path = path.parent / os.path.expanduser(stored_path)
            if not os.path.exists(target_path):
                raise WorkbenchError(f"{path}, at {key}: there is nothing at {target_path}.")
            absolute_paths[key] = resolve_path(target_path)
        if is_recipe_name(absolute_paths["data"].name):
            raise WorkbenchError(f"{path}, at data: name the data itself, and not a recipe.")
        return recipe.model_copy(update=absolute_paths)

    def write_file(self, path: Path) -> None:
        """Write the recipe to `path` as JSON."""
        relative_paths = {
            key: Path(os.path.relpath(target_path, path.parent)).as_posix()
            for key, target_path in self._get_paths().items()
        }
        write_json(path, relative_paths | self.options)

    def _get_paths(self) -> dict[str, Path]:
        return {"data": self.data} | ({"images": self.images} if self.images else {})
