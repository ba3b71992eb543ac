"""Normalization and matching of image ids, file names, class names and split names.

Different tools write one image as `17`, `17.0`, `"000017"` or `"images/17.JPG"`. The image index,
the caption reader, the box reader and the predictions readers all compare names through this
module.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Protocol

from workbench.common.errors import WorkbenchError
from workbench.common.ragged import Array
from workbench.data.vocabulary import normalize_spelling

SPLIT_PATTERNS = {"train": "train|training", "val": "val|valid|validation", "test": "test|testing"}
_FLOAT_ID_PATTERN = re.compile(r"(-?\d+)\.0+")


class ImageCollection(Protocol):
    """The attributes of `SceneGraphs` that identify its images."""

    @property
    def ids(self) -> Array:
        """(B,) image ids."""

    @property
    def images(self) -> Array:
        """(B,) images. An image that is a file has a `path` attribute."""


def normalize_id(text: str) -> str:
    """Strip surrounding whitespace, and the ".0" that a float column appends to an integer id."""
    text = text.strip()
    if "." in text and (match := _FLOAT_ID_PATTERN.fullmatch(text)):
        return match[1]
    return text


def normalize_name(text: str) -> str:
    """Collapse whitespace and convert to Unicode NFC, because macOS decomposes accents."""
    return unicodedata.normalize("NFC", " ".join(text.replace("\0", " ").split()))


def normalize_path(path: str) -> str:
    """Return a platform-independent form of `path`: forward slashes, case-folded, Unicode NFC."""
    return unicodedata.normalize("NFC", path.replace("\\", "/").casefold())


def get_stem(name: str) -> str:
    """Return a file name without its directories and extension.

    An extension starts with a letter, so the stem of "frame.001" is "frame.001".
    """
    base_name = name.replace("\\", "/").rpartition("/")[2]
    stem, _, extension = base_name.rpartition(".")
    return stem if stem and extension[:1].isalpha() else base_name


def list_path_suffixes(path: str) -> list[str]:
    """Return the trailing subpaths of `path`, longest first: "a/b.jpg", then "b.jpg"."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def infer_split(name: str) -> str | None:
    """Return "train", "val" or "test" if a word in a file or directory name denotes that split."""
    normalized_name = unicodedata.normalize("NFKC", name).lower()
    for split, pattern in SPLIT_PATTERNS.items():
        if re.search(rf"(?<![a-z])({pattern})(?![a-z])", normalized_name):
            return split
    return None


def infer_directory_split(directories: Sequence[str]) -> str | None:
    """Return the split of the innermost of a path's `directories` that is named after one."""
    return next(filter(None, map(infer_split, reversed(directories))), None)


def compute_name_key(text: str) -> str:
    """Return the comparison key of a class or predicate name.

    The key ignores letter case, full-width letters, word separators and a trailing period.
    """
    return normalize_spelling(unicodedata.normalize("NFKC", text).strip().rstrip("."))


def compute_stem_key(name: str) -> str:
    """Return the normalized stem of an image's file name or id. Leading zeros are kept."""
    return normalize_id(get_stem(normalize_path(name)))


@lru_cache(maxsize=1 << 12)  # Every record of a detection list repeats its image and category.
def compute_image_key(name: str) -> str:
    """Return the comparison key of an image name: "17" for "17.0", "000017" and "a/17.JPG"."""
    key = compute_stem_key(name.strip())
    return (key.lstrip("0") or "0") if key.isdecimal() else key


def match_image_names(
    names: Collection[str],
    images: ImageCollection,
    prefer_file_names: bool = False,
    annotated_file_names: Mapping[str, str] = {},
) -> dict[str, str]:
    """Match another tool's image names to `images`, by id and then by file name.

    Args:
        names: The image names in the other tool's file.
        images: The images to match.
        prefer_file_names: Ignore the ids if the file stems match at least as many names. This is
            for formats that name image files, where 17.jpg may have the id 5.
        annotated_file_names: The annotation's file name by image id, for images without a file.

    Returns:
        The matching name by image id. An image without a match is omitted.

    Raises:
        WorkbenchError: Two names match one image, or one name matches two images.
    """
    file_names = [
        getattr(image, "path", None) or annotated_file_names.get(image_id, "")
        for image_id, image in zip(images.ids, images.images, strict=True)
    ]
    use_ids = not (prefer_file_names and _are_file_stems(names, images.ids, file_names))
    exact_ids = set(images.ids) if use_ids else set()
    names_by_key: dict[str, list[str]] = {}
    names_by_path: dict[str, list[str]] = {}
    for name in names:
        if name not in exact_ids:
            path = normalize_path(name)
            names_by_key.setdefault(compute_image_key(name), []).append(name)
            names_by_path.setdefault(path, []).append(name)
            names_by_path.setdefault(_mask_extension(path), []).append(name)

    name_by_image: dict[str, str] = {}
    image_by_name: dict[str, str] = {}
    for image_id, file_name in zip(images.ids, file_names, strict=True):
        candidates = names_by_key.get(compute_image_key(file_name), []) if file_name else []
        if len(candidates) > 1:
            candidates = _match_longest_suffix(file_name, names_by_path) or candidates
        if use_ids and image_id in names:
            candidates = [image_id]
        elif use_ids and not candidates:
            candidates = names_by_key.get(compute_image_key(image_id), [])
        if not candidates:
            continue
        name = candidates[0]
        if len(candidates) > 1:
            raise WorkbenchError(f"both {name} and {candidates[1]} could be the image {image_id}")
        first_image_id = image_by_name.setdefault(name, image_id)
        if first_image_id != image_id:
            raise WorkbenchError(f"{name} could be the image {first_image_id} or {image_id}")
        name_by_image[image_id] = name
    return name_by_image


def select_best_matching[T](matchings: Iterable[dict[str, list[T]]]) -> dict[str, list[T]]:
    """Return the matching that resolves the most names, and then the most names unambiguously.

    The numeric ids of two datasets can coincide by chance, so the names of one file are all
    matched by the same kind of key.

    Args:
        matchings: For each kind of key, the candidate images by name. The first wins a tie.
    """

    def count_matches(matching: dict[str, list[T]]) -> tuple[int, int]:
        candidate_counts = [len(candidates) for candidates in matching.values()]
        return len(candidate_counts) - candidate_counts.count(0), candidate_counts.count(1)

    return max(matchings, key=count_matches)


def _match_longest_suffix(file_name: str, names_by_path: Mapping[str, list[str]]) -> list[str]:
    """Disambiguate names of one stem by their directories, with the same extension or any."""
    suffixes = list_path_suffixes(normalize_path(file_name))
    for suffix in [*suffixes, *map(_mask_extension, suffixes)]:
        if suffix in names_by_path:
            return names_by_path[suffix]
    return []


def _mask_extension(path: str) -> str:
    """Replace the extension of a normalized path with ".*"."""
    return path[: path.rfind("/") + 1] + get_stem(path) + ".*"


def _are_file_stems(names: Collection[str], image_ids: Array, file_names: Sequence[str]) -> bool:
    """Return whether the file stems differ from the ids, and match at least as many names."""
    ids_and_stems = [
        (image_id, get_stem(file_name))
        for image_id, file_name in zip(image_ids, file_names, strict=True)
        if file_name
    ]
    id_match_count = sum(image_id in names for image_id, _ in ids_and_stems)
    stem_match_count = sum(stem in names for _, stem in ids_and_stems)
    stems_differ = any(image_id != stem for image_id, stem in ids_and_stems)
    return stems_differ and stem_match_count >= max(id_match_count, 1)
