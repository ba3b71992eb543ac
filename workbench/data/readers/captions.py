"""Finding, reading and writing a dataset's captions, in the COCO format."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, NotRequired

import numpy as np
from pydantic import BeforeValidator
from typing_extensions import TypedDict

from workbench.common.errors import WorkbenchError, format_list
from workbench.common.files import PathLike, read_json, resolve_path, write_json
from workbench.common.fingerprints import compute_fingerprint
from workbench.data.dataset import SPLITS, Dataset
from workbench.data.graphs import SceneGraphs
from workbench.data.matching import (
    compute_image_key,
    compute_stem_key,
    normalize_id,
    select_best_matching,
)
from workbench.data.parsing.coco_schema import CocoCaptionsFile, CocoId
from workbench.data.readers.base import DatasetDirectory
from workbench.data.readers.recipe import Recipe
from workbench.data.vocabulary import Vocabulary

logger = logging.getLogger("workbench")
Captions = dict[str, dict[str, list[str]]]  # By split, then by image id.
CaptionFiles = PathLike | Sequence[PathLike] | None


class _SplitImage(NamedTuple):
    split: str
    image_id: str


class _ImageLookups(NamedTuple):
    """A dataset's images by each kind of key that a caption file may use."""

    by_file_stem: dict[str, list[_SplitImage]]
    by_coco_id: dict[str, list[_SplitImage]]
    by_id: dict[str, list[_SplitImage]]
    by_image_key: dict[str, list[_SplitImage]]


class _VisualGenomeImage(TypedDict):
    image_id: CocoId
    coco_id: NotRequired[CocoId | None]


def _wrap_results_list(content: Any) -> Any:
    """Accept a captioning model's results file, which is only the list of annotations."""
    return {"annotations": content} if isinstance(content, list) else content


_CaptionsFile: Any = Annotated[CocoCaptionsFile, BeforeValidator(_wrap_results_list)]


def load_captions(dataset: Dataset, files: CaptionFiles = None) -> Captions:
    """Load the captions of a dataset's images.

    Args:
        dataset: The dataset.
        files: Caption files, or directories to search; by default, the dataset's directory. The
            default for a generated dataset is one sentence about a true relation of each image.

    Returns:
        The distinct captions by split and image id.

    Raises:
        WorkbenchError: No file was found, a file is invalid, or an id matches several images.
    """
    if files is None and dataset.is_generated:
        return _generate_captions(dataset)
    captions: Captions = {split: {} for split in SPLITS}
    for path in _resolve_caption_files(dataset, files):
        for (split, image_id), sentences in _read_file(path, dataset).items():
            previous_sentences = captions[split].get(image_id, [])
            captions[split][image_id] = list(dict.fromkeys(previous_sentences + sentences))
    return captions


def has_captions(dataset: Dataset) -> bool:
    """Return whether `load_captions` finds captions without being given a file."""
    if dataset.is_generated:
        return True
    return dataset.path is not None and bool(find_caption_files(_open_directory(dataset.path).path))


def find_caption_files(directory: Path) -> list[Path]:
    """Return the JSON files with "caption" in their name, in `directory` or one level below."""
    paths = sorted([*directory.glob("[!.]*"), *directory.glob("[!.]*/[!.]*.[jJ][sS][oO][nN]")])
    return [
        path for path in paths if "caption" in path.name.lower() and path.suffix.lower() == ".json"
    ]


def write_captions(path: Path, captions: Captions, images: Iterable[tuple[str, str, str]]) -> None:
    """Write a COCO caption file, unless none of `images` has a caption.

    Args:
        path: The output file.
        captions: A result of `load_captions`.
        images: The split, id and file name of each image to include.
    """
    # The validation images may be stored in the training split.
    captions = captions | {"train": captions["val"] | captions["train"]}
    captioned_images = [
        (split, image_id, file_name)
        for split, image_id, file_name in images
        if image_id in captions[split]
    ]
    if not captioned_images:
        return
    are_ids_unique = len({image_id for _, image_id, _ in captioned_images}) == len(captioned_images)
    records, annotations = [], []
    for split, image_id, file_name in captioned_images:
        key = image_id if are_ids_unique else f"{split}-{image_id}"
        records.append({"id": key, "file_name": file_name})
        annotations += [{"image_id": key, "caption": text} for text in captions[split][image_id]]
    write_json(path, {"images": records, "annotations": annotations})


def _open_directory(dataset_path: Path) -> DatasetDirectory:
    return DatasetDirectory(Recipe.from_path(dataset_path).data)


def _resolve_caption_files(dataset: Dataset, files: CaptionFiles) -> list[Path]:
    if files is None:
        search_paths = [_open_directory(dataset.path).path] if dataset.path else []
    elif isinstance(files, str | os.PathLike):
        search_paths = [resolve_path(files)]
    else:
        search_paths = [resolve_path(file) for file in files]
    paths = []
    for path in search_paths:
        if not path.exists():
            raise WorkbenchError(f"There is no caption file or directory at {path}.")
        paths += find_caption_files(path) if path.is_dir() else [path]
    if not paths:
        raise WorkbenchError(
            f"No captions of {dataset.title} were found. Put a COCO-style captions.json in "
            f"{format_list(search_paths) or 'a directory'}, or pass one as `captions`."
        )
    return paths


def _read_file(path: Path, dataset: Dataset) -> dict[_SplitImage, list[str]]:
    """Return the captions of one file by the dataset's image."""
    content = read_json(path, _CaptionsFile)
    sentences_by_id: dict[str, list[str]] = defaultdict(list)
    for record in content["annotations"]:
        sentences = [" ".join(text.split()) for text in record["caption"] if text.strip()]
        sentences_by_id[normalize_id(record["image_id"])] += sentences
    stem_by_id = {
        normalize_id(image["id"]): compute_stem_key(image.get("file_name") or "")
        for image in content.get("images") or []
    }
    lookups = _index_images(dataset)
    ids = list(sentences_by_id)
    stems = {key: stem_by_id.get(key) or compute_stem_key(key) for key in ids}
    matching = select_best_matching(
        [
            {key: lookups.by_file_stem.get(stems[key], []) for key in ids},
            {key: lookups.by_coco_id.get(key, []) for key in ids},
            {key: lookups.by_id.get(key, []) for key in ids},
            {key: lookups.by_image_key.get(compute_image_key(key), []) for key in ids},
        ]
    )
    sentences_by_image: dict[_SplitImage, list[str]] = defaultdict(list)
    for key, images in matching.items():
        if images and sentences_by_id[key]:
            _check_unique_match(path, key, images)
            sentences_by_image[images[0]] += sentences_by_id[key]
    if not sentences_by_image:
        logger.warning(
            "No caption in %s is of an image of %s. Its ids are: %s; the data's are: %s.",
            path,
            dataset.title,
            format_list(ids, 3) or "none",
            format_list(lookups.by_id, 3),
        )
    return sentences_by_image


def _check_unique_match(path: Path, caption_id: str, images: list[_SplitImage]) -> None:
    if images[0].split != images[-1].split:
        raise WorkbenchError(
            f"In {path}, image {caption_id} could be the {images[0].split} or the "
            f"{images[-1].split} split's. List the images' file names under `images`."
        )
    if len(images) > 1:
        raise WorkbenchError(
            f"In {path}, image {caption_id} could be {images[0].image_id} or "
            f"{images[1].image_id}. Use those ids."
        )


def _index_images(dataset: Dataset) -> _ImageLookups:
    coco_ids = _read_coco_ids(dataset)
    lookups = _ImageLookups({}, {}, {}, {})
    for split in SPLITS:
        graphs = dataset.used_splits[split]
        file_names = dataset.get_file_names(split)
        for image_id, image in zip(graphs.ids, graphs.images, strict=True):
            file_name = getattr(image, "path", None) or file_names.get(image_id, image_id)
            for lookup, key in (
                (lookups.by_file_stem, compute_stem_key(file_name)),
                (lookups.by_coco_id, coco_ids.get(normalize_id(image_id))),
                (lookups.by_id, normalize_id(image_id)),
                (lookups.by_image_key, compute_image_key(image_id)),
            ):
                if key:
                    lookup.setdefault(key, []).append(_SplitImage(split, image_id))
    return lookups


def _read_coco_ids(dataset: Dataset) -> dict[str, str]:
    """Return the COCO id by image id, which Visual Genome lists in image_data.json."""
    path = dataset.path and _open_directory(dataset.path).find_entry("image_data.json")
    images = read_json(path, list[_VisualGenomeImage]) if path else []
    return {
        normalize_id(image["image_id"]): normalize_id(image.get("coco_id") or "")
        for image in images
    }


def _generate_captions(dataset: Dataset) -> Captions:
    ground_truth = dataset.truth or dataset
    graphs = SceneGraphs.concat(list(ground_truth.stored.values()))
    return {
        split: {
            image_id: [_generate_caption(graphs[image_id], ground_truth.vocabulary)]
            for image_id in dataset.split(split).ids
        }
        for split in SPLITS
    }


def _generate_caption(graph: SceneGraphs, vocabulary: Vocabulary) -> str:
    """Describe one random relation, as a real caption describes only a part of its image."""
    rng = np.random.default_rng(int(compute_fingerprint(graph.ids[0]), 16))
    subject_label, object_label, predicate = rng.choice(graph.triplets)
    subject_phrase = _add_article(vocabulary.classes[subject_label])
    object_phrase = _add_article(vocabulary.classes[object_label])
    return f"{subject_phrase} {vocabulary.predicates[predicate]} {object_phrase}.".capitalize()


def _add_article(noun: str) -> str:
    return f"an {noun}" if noun[0] in "aeiou" else f"a {noun}"
