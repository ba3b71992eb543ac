"""`save_dataset`: conversion of a dataset, with its images and captions, to another format."""

import logging
import shutil
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from workbench.common import outputs
from workbench.common.errors import WorkbenchError, format_list, resolve_choice
from workbench.common.files import PathLike, read_json, resolve_path, write_atomically, write_json
from workbench.common.fingerprints import compute_file_digest
from workbench.common.progress import create_progress_bar
from workbench.data.constants import RECIPE_SUFFIX
from workbench.data.dataset import SPLITS, Dataset
from workbench.data.graphs import SceneGraphs
from workbench.data.images.files import ImageHeader, LazyImage, PhotoFile
from workbench.data.images.index import MANIFEST_FILE
from workbench.data.load import DataLike, load_dataset
from workbench.data.matching import get_stem
from workbench.data.readers.base import DatasetDirectory
from workbench.data.readers.captions import find_caption_files, load_captions, write_captions
from workbench.data.readers.recipe import Recipe, is_recipe_name
from workbench.data.writers import annotations

OUTPUT_FORMATS = ("coco-sg", "vg150", "recipe")


def save_dataset(
    data: DataLike,
    out: PathLike,
    format: str | None = None,
    *,
    photos: bool = True,
    overwrite: bool = False,
) -> Path:
    """Write a dataset in another format, atomically.

    Args:
        data: A `Dataset`, or anything that `load_dataset` accepts.
        out: A new directory, which receives the annotations, captions and images. A path that ends
            in .recipe.json receives only the data's path and read options.
        format: "coco-sg", "vg150" or "recipe". By default, "recipe" if `out` is named like one,
            and "coco-sg" otherwise.
        photos: Copy the image files.
        overwrite: Replace a recipe, or a directory that this function wrote and in which no file
            was added or edited since.

    Returns:
        The absolute path of the output.

    Raises:
        WorkbenchError: If `out` does not suit `format`, or exists and cannot be replaced.
    """
    output_path = resolve_path(out)
    format = _resolve_format(format, output_path)
    dataset = load_dataset(data)
    if format == "recipe":
        _save_recipe(dataset, output_path, overwrite)
        return output_path
    _check_output_directory(output_path, dataset, overwrite)
    splits = _collect_splits(dataset, format)
    with write_atomically(output_path, replace_directory=overwrite) as temporary_directory:
        _write_dataset(dataset, splits, temporary_directory, format, copy_images=photos)
        digests = _write_manifests(temporary_directory)
        if overwrite and output_path.exists():  # again, since writing may have taken minutes
            _check_unedited(output_path, digests)
    return output_path


def _resolve_format(format: str | None, output_path: Path) -> str:
    """Return the member of `OUTPUT_FORMATS` to write, and check it against `output_path`."""
    has_recipe_name = is_recipe_name(output_path.name)
    if not format:
        format = "recipe" if has_recipe_name else "coco-sg"
    elif format.lower() == "coco":
        format = "coco-sg"
    format = resolve_choice("format", format, OUTPUT_FORMATS)
    if (format == "recipe") != has_recipe_name:
        raise WorkbenchError(
            f"Cannot write format={format!r} to {output_path}: the name of a recipe, and of no "
            f"other output, ends in {RECIPE_SUFFIX}."
        )
    if format != "recipe" and output_path.suffix.lower() in (".json", ".h5", ".csv"):
        raise WorkbenchError(
            f"A {format} dataset is a directory, but {output_path} is a file name. Remove the "
            f"suffix {output_path.suffix}."
        )
    return format


def _save_recipe(dataset: Dataset, path: Path, overwrite: bool) -> None:
    if not dataset.path:
        raise WorkbenchError(f"{dataset.title} has no files that a recipe could refer to.")
    if path.exists() and not overwrite:
        raise WorkbenchError(f"{path} already exists. Add --overwrite, or choose another path.")
    data_path = Recipe.from_path(dataset.path).data
    Recipe(data=data_path, images=dataset.images, **dataset.options).write_file(path)


def _write_dataset(
    dataset: Dataset,
    splits: dict[str, SceneGraphs],
    directory: Path,
    format: str,
    copy_images: bool,
) -> None:
    """Write the annotations, the captions and optionally the image files to `directory`."""
    graphs = SceneGraphs.concat(list(splits.values()))
    headers = [
        _read_header(image) for image in create_progress_bar(graphs.images, "Reading image sizes")
    ]
    graphs = _scale_to_file_sizes(graphs, headers)
    image_splits = [split for split, part in splits.items() for _ in part.ids]
    file_names = _choose_file_names(dataset, graphs, image_splits, headers, format, copy_images)
    split_indices = {split: np.flatnonzero(np.equal(image_splits, split)) for split in splits}
    if format == "vg150":
        scaled_splits = {split: graphs[indices] for split, indices in split_indices.items()}
        annotations.write_vg150(directory, scaled_splits, dataset.vocabulary, file_names)
    else:
        for split, indices in split_indices.items():
            names = [file_names[index] for index in indices]
            annotations.write_coco(directory / split, graphs[indices], dataset.vocabulary, names)

    is_copied = graphs.has_image & copy_images
    for index in create_progress_bar(np.flatnonzero(is_copied), "Copying images"):
        subdirectory = "VG_100K" if format == "vg150" else image_splits[index]
        image_path = directory / subdirectory / file_names[index]
        _write_image(graphs.images[index], headers[index], image_path)

    # VG150 records no file name for an image that is not copied, so its captions use the id.
    has_file_name = is_copied | (format != "vg150")
    caption_names = np.where(has_file_name, np.array(file_names, object), graphs.ids).tolist()
    _copy_captions(dataset, zip(image_splits, graphs.ids, caption_names, strict=True), directory)


def _write_manifests(directory: Path) -> dict[str, str]:
    """Record the names and digests of the files in `directory`, and return the digests."""
    names = _list_files(directory)
    write_json(directory / MANIFEST_FILE, names)
    digests = {name: compute_file_digest(directory / name) for name in names}
    outputs.append_manifest(directory / outputs.OUTPUT_MANIFEST_FILE, digests)
    return digests


def _check_output_directory(directory: Path, dataset: Dataset, overwrite: bool) -> None:
    """Raise unless `directory` is absent, empty, or an earlier conversion that can be replaced."""
    if not directory.exists() or (directory.is_dir() and not any(directory.iterdir())):
        return
    if not (directory / MANIFEST_FILE).is_file():
        raise WorkbenchError(
            f"{directory} already exists, and `convert` did not write it, so not even --overwrite "
            "replaces it. Choose a new output directory."
        )
    if not overwrite:
        raise WorkbenchError(
            f"{directory} already holds a dataset. Add --overwrite, or choose another directory."
        )
    data_path = dataset.path and Recipe.from_path(dataset.path).data
    if any(path and path.is_relative_to(directory) for path in (data_path, dataset.images)):
        raise WorkbenchError(
            f"{directory} holds the data that is being read. Choose another output directory."
        )
    _check_unedited(directory, None)


def _check_unedited(directory: Path, new_digests: Mapping[str, str] | None) -> None:
    """Raise if replacing the conversion in `directory` would delete an added or edited file.

    Args:
        directory: An earlier output of `save_dataset`.
        new_digests: The digests of the replacement's files; None if it is not written yet.
    """
    if not (names := _list_files(directory)):
        return
    manifest_path = directory / MANIFEST_FILE
    if added := sorted(set(names) - set(read_json(manifest_path, list[str]))):
        raise WorkbenchError(
            f"Replacing {directory} would delete {format_list(added)}. Move them first."
        )
    recorded_digests = outputs.read_manifest(directory)

    def is_edited(name: str) -> bool:
        path = directory / name
        if name in recorded_digests:
            return compute_file_digest(path) not in recorded_digests[name]
        # Version 0.2.0 recorded no digests, and wrote the manifest last.
        if new_digests is None or path.stat().st_mtime_ns <= manifest_path.stat().st_mtime_ns:
            return False
        return compute_file_digest(path) != new_digests.get(name)

    if edited := [name for name in names if is_edited(name)]:
        raise WorkbenchError(
            f"Replacing {directory} would lose your edits to {format_list(edited)}. Move that "
            "conversion, or choose another output directory."
        )


def _list_files(directory: Path) -> list[str]:
    """Return the relative paths of the files and links below `directory`, except manifests."""
    paths = (path for path in directory.rglob("*") if path.is_symlink() or not path.is_dir())
    names = {path.relative_to(directory).as_posix() for path in paths}
    return sorted(names - {MANIFEST_FILE, outputs.OUTPUT_MANIFEST_FILE})


def _collect_splits(dataset: Dataset, format: str) -> dict[str, SceneGraphs]:
    """Return the non-empty splits, with a "val" split if a reader would not hold it out again."""
    splits = dict(dataset.stored)
    holds_out_images = dataset.validation_ids and "train" in splits and not splits.get("val")
    is_reproducible = format == "vg150" and dataset.format == "VG150"
    if holds_out_images and not is_reproducible:
        splits["train"] = dataset.split("train", unrelated=True)
        splits["val"] = dataset.split("val")
    if not any(splits.values()):
        raise WorkbenchError(f"{dataset.title} has no image to write.")
    return {split: splits[split] for split in SPLITS if splits.get(split)}


def _read_header(image: LazyImage | None) -> ImageHeader | None:
    if isinstance(image, PhotoFile):
        with suppress(WorkbenchError):  # an unreadable file is copied unchanged
            return image.read_header()
    return None


def _scale_to_file_sizes(graphs: SceneGraphs, headers: Sequence[ImageHeader | None]) -> SceneGraphs:
    """Scale the boxes to the pixels of each image file, since other tools do not."""
    sizes = graphs.sizes.copy()
    for index, (image, header) in enumerate(zip(graphs.images, headers, strict=True)):
        if header:
            sizes[index] = image.get_size(header)
    has_size = graphs.sizes.all(1)
    scales = np.ones_like(sizes)
    scales[has_size] = sizes[has_size] / graphs.sizes[has_size]
    box_scales = np.tile(scales, 2)[graphs.box_image_indices]
    return replace(graphs, sizes=sizes, boxes=graphs.boxes * box_scales)


def _choose_file_names(
    dataset: Dataset,
    graphs: SceneGraphs,
    image_splits: Sequence[str],
    headers: Sequence[ImageHeader | None],
    format: str,
    copy_images: bool,
) -> list[str]:
    """Return the file name to record for each image: that of its copy, or else the original."""
    names = [
        image.path
        if isinstance(image, PhotoFile)
        else dataset.file_names.get((split, image_id), f"{image_id}.jpg")
        for image, split, image_id in zip(graphs.images, image_splits, graphs.ids, strict=True)
    ]
    stem_counts = Counter(get_stem(name).casefold() for name in names)
    vg150_ids = annotations.assign_vg150_ids(graphs.ids)
    for index in np.flatnonzero(graphs.has_image).tolist():
        path = Path(names[index])
        stem = get_stem(names[index])
        is_ambiguous = stem_counts[stem.casefold()] > 1
        if not copy_images:
            part_count = 2 if is_ambiguous else 1
            names[index] = Path(*path.parts[-part_count:]).as_posix()
        elif format == "vg150":
            names[index] = f"{vg150_ids[index]}.jpg"
        else:
            is_reencoded = _requires_encoding(graphs.images[index], headers[index])
            suffix = ".jpg" if is_reencoded else path.suffix
            qualifier = f"-{image_splits[index]}-{index}" if is_ambiguous else ""
            names[index] = stem.lstrip(".") + qualifier + suffix
    return names


def _copy_captions(
    dataset: Dataset, images: Iterable[tuple[str, str, str]], directory: Path
) -> None:
    """Write the captions of `images`, given as (split, id, file name), to captions.json.

    The caption files are not copied as they are, because the names and ids by which they refer to
    images may not survive the conversion.
    """
    if not dataset.path:
        return
    data_directory = DatasetDirectory(Recipe.from_path(dataset.path).data).path
    if caption_files := find_caption_files(data_directory):
        try:
            captions = load_captions(dataset, caption_files)
            write_captions(directory / "captions.json", captions, images)
        except WorkbenchError as error:
            logging.getLogger("workbench").warning("%s The captions are left out.", error)


def _requires_encoding(image: LazyImage, header: ImageHeader | None) -> bool:
    """Return whether `image` has no file, or an EXIF rotation, which tools apply inconsistently."""
    return not isinstance(image, PhotoFile) or (header is not None and header.transpose is not None)


def _write_image(image: LazyImage, header: ImageHeader | None, path: Path) -> None:
    """Copy or encode an image. With a link, an edit of the output would change the original."""
    path.parent.mkdir(exist_ok=True)
    with path.open("xb") as file:
        if isinstance(image, PhotoFile) and not _requires_encoding(image, header):
            with open(image.path, "rb") as source:
                shutil.copyfileobj(source, file)
        else:
            image.open().save(file, "JPEG", quality=95, subsampling=0)
