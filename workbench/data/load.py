"""The entry points that load a dataset, or a list of image files."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from workbench.common.errors import WorkbenchError, format_list
from workbench.common.files import PathLike, pause_garbage_collection, resolve_path
from workbench.data.constants import RECIPE_SUFFIX
from workbench.data.dataset import Dataset
from workbench.data.graphs import SceneGraphs
from workbench.data.images.files import HEIF_SUFFIXES, IMAGE_SUFFIXES, PhotoFile
from workbench.data.images.index import ImageIndex, list_files
from workbench.data.parsing.arrays import check_pixel_units
from workbench.data.parsing.fields import add_error_context
from workbench.data.readers.base import DatasetDirectory, ReadOptions
from workbench.data.readers.image_sizes import check_orientation
from workbench.data.readers.recipe import Recipe, is_recipe_name
from workbench.data.readers.selection import select_reader
from workbench.data.splits import assign_test_split
from workbench.data.synthetic.demo import generate_demo
from workbench.data.transforms import truncate_vocabulary

DataLike = Dataset | PathLike
# Control characters and surrogates are valid in a file name, but not in SVG or XML.
_INVALID_XML_PATTERN = re.compile(r"[\x00-\x1f\ud800-\udfff]")


def load_photos(*paths: PathLike) -> SceneGraphs:
    """Load image files as scene graphs without boxes.

    Args:
        *paths: Image files, or directories, which are searched recursively.

    Returns:
        One image per file. Its id is the file's stem, or its path if several files share the stem.

    Raises:
        WorkbenchError: A path does not exist, or no image file was found.
    """
    files: list[str] = []
    for given_path in paths:
        path = Path(given_path).expanduser()
        if not path.exists():
            raise WorkbenchError(f"There is no image file or directory at {path}.")
        files += (
            list_files(path, suffixes=IMAGE_SUFFIXES | HEIF_SUFFIXES)
            if path.is_dir()
            else [str(path)]
        )
    files = list(dict.fromkeys(files))
    if not files:
        raise WorkbenchError(f"No image files were found in {format_list(paths)}.")
    stems = [Path(file).stem for file in files]
    stem_counts = Counter(stems)
    image_ids = [
        _escape_invalid_characters(stem if stem_counts[stem] == 1 else file)
        for stem, file in zip(stems, files, strict=True)
    ]
    images = [PhotoFile(file) for file in files]
    return SceneGraphs.from_arrays(image_ids, [0] * len(image_ids), [], [], images=images)


def load_dataset(
    data: DataLike = "demo", images: PathLike | None = None, **options: Any
) -> Dataset:
    """Load a dataset, detecting its format from its files.

    Args:
        data: A directory or a file in any format of docs/data.md, a recipe file, "demo" for the
            generated dataset, or a `Dataset`, which is returned unchanged.
        images: The directory of the image files; by default, the dataset's directory. Files are
            found by stem at any depth. It takes precedence over a recipe's value.
        **options: `orientation`, `sizes`, `max_classes`, `max_predicates`, `test_share`,
            `encoding` and `hyperparameters`; see `ReadOptions`. They take precedence over a
            recipe's values. An option that is None is ignored.

    Raises:
        WorkbenchError: The format is unknown, a file or an option is invalid, or the orientation
            of an image is ambiguous.
    """
    options = {name: value for name, value in options.items() if value is not None}
    if isinstance(data, Dataset) or data == "demo":
        read_options = ReadOptions.create(**options)
        dataset = data if isinstance(data, Dataset) else generate_demo()
        _check_options_unchanged(dataset, images, read_options)
        return dataset
    path = resolve_path(data)
    if not path.exists():
        raise WorkbenchError(f"There is no dataset at {data}. Pass a directory, a file, or 'demo'.")
    recipe = Recipe.from_path(path)
    dataset = read_dataset(path, images or recipe.images, recipe.options | options)
    check_orientation(dataset)
    return dataset


def read_dataset(data: PathLike, images: PathLike | None, options: dict[str, Any]) -> Dataset:
    """Read a dataset with exactly these options, as when the data of a stored run is reopened.

    Unlike `load_dataset`, this ignores the options in a recipe, which may have been edited since.
    Images of ambiguous orientation are used as stored, with an entry in `Dataset.warnings`, because
    version 0.2.0 trained on them that way.

    Args:
        data: A dataset's directory or file, or a recipe file.
        images: The directory of the image files, or None for the dataset's directory.
        options: Values of the fields of `ReadOptions`.
    """
    path = resolve_path(data)
    read_options = ReadOptions.create(**options)
    image_directory = None if images is None else resolve_path(images)
    if image_directory and not image_directory.is_dir():
        raise WorkbenchError(f"There is no image directory at {images}.")
    directory = DatasetDirectory(Recipe.from_path(path).data)
    reader = select_reader(directory, read_options.hyperparameters)
    with pause_garbage_collection():
        image_index = ImageIndex(image_directory or directory.path, read_options.orientation)
        raw_dataset = reader.read_dataset(directory, image_index, read_options)
        if image_index.exclude_substitutes():
            raw_dataset = reader.read_dataset(directory, image_index, read_options)
    with add_error_context(path):
        check_pixel_units(graphs.boxes for graphs in raw_dataset.stored.values())

    dataset = raw_dataset
    if reader.has_open_vocabulary or read_options.test_share is not None:
        dataset = assign_test_split(dataset, read_options.test_share)
    with add_error_context(path):
        dataset = truncate_vocabulary(
            dataset,
            read_options.max_classes,
            read_options.max_predicates,
            reader.has_open_vocabulary,
        )
    return replace(
        dataset,
        name=path.name[: -len(RECIPE_SUFFIX)] if is_recipe_name(path.name) else dataset.name,
        path=path,
        images=image_directory,
        options=read_options.model_dump(exclude_defaults=True),
        original_counts=None if dataset.stored is raw_dataset.stored else raw_dataset.counts(),
    )


def _check_options_unchanged(
    dataset: Dataset, images: PathLike | None, options: ReadOptions
) -> None:
    """Raise a WorkbenchError if read options would change a dataset that is already loaded."""
    given_options = options.model_dump(exclude_defaults=True)
    changed_names = list(given_options) if given_options != dataset.options else []
    if images and resolve_path(images) != dataset.images:
        changed_names.append("images")
    if changed_names:
        raise WorkbenchError(
            f"{dataset.title} is not being read from files, "
            f"so {format_list(changed_names)} cannot apply."
        )


def _escape_invalid_characters(name: str) -> str:
    """Percent-encode the characters of `name` that XML does not allow."""
    return _INVALID_XML_PATTERN.sub(lambda match: f"%{ord(match[0]) & 255:02X}", name)
