"""Listing the image files below a directory, and finding the file that an annotation names."""

import os
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from workbench.common.errors import WorkbenchError, format_list
from workbench.data.images.files import HEIF_SUFFIXES, IMAGE_SUFFIXES, PhotoFile
from workbench.data.matching import (
    get_stem,
    infer_directory_split,
    list_path_suffixes,
    normalize_path,
)

MANIFEST_FILE = ".converted.json"  # Lists the files of a directory that `save_dataset` wrote.
ImageRequest = tuple[str, str]  # An annotation's normalized file name, and its split.


def list_files(
    directory: Path, include_converted: bool = True, suffixes: set[str] = IMAGE_SUFFIXES
) -> list[str]:
    """Return the paths of the files below `directory`, in a deterministic order.

    Symbolic links are followed. Hidden files and directories are skipped.

    Args:
        directory: The root of the search.
        include_converted: Also search the subdirectories that `save_dataset` wrote.
        suffixes: The lower-case file extensions to include, with their dots.
    """
    paths = []
    visited_directories: set[str] = set()
    extensions = tuple(suffixes)
    for parent, subdirectories, file_names in os.walk(directory, followlinks=True):
        real_path = os.path.realpath(parent)
        is_root = not visited_directories
        is_excluded = not include_converted and not is_root and MANIFEST_FILE in file_names
        if is_excluded or real_path in visited_directories:
            subdirectories.clear()
            continue
        visited_directories.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        prefix = os.path.join(parent, "")
        paths += [
            prefix + name
            for name in sorted(file_names)
            if name[0] != "." and name.lower().endswith(extensions)
        ]
    return paths


class ImageIndex:
    """The image files below a directory by stem, since annotations often give a wrong extension.

    Args:
        directory: The root of the image files.
        orientation: The value of `ReadOptions.orientation`, which each `PhotoFile` receives.
    """

    def __init__(self, directory: Path, orientation: str = "auto") -> None:
        self.directory = directory
        self.orientation = orientation
        self.paths_by_stem: dict[str, list[str]] = defaultdict(list)
        self._suffix_indices: dict[str, dict[str, list[str]]] = {}
        self._requests_by_path: dict[str, list[ImageRequest]] = defaultdict(list)
        self._excluded_requests: set[ImageRequest] = set()
        for path in list_files(
            directory, include_converted=False, suffixes=IMAGE_SUFFIXES | HEIF_SUFFIXES
        ):
            self.paths_by_stem[normalize_path(get_stem(path))].append(path)
        for paths in self.paths_by_stem.values():
            if len(paths) > 1:  # Prefer a JPEG export to the HEIC original beside it.
                decodable_paths = [
                    path for path in paths if path.lower().endswith(tuple(IMAGE_SUFFIXES))
                ]
                paths[:] = decodable_paths or paths

    def find_image(
        self, name: str, split: str, annotated_size: tuple[float, float] | None = None
    ) -> PhotoFile | None:
        """Return the image file that an annotation names, or None if there is none.

        Args:
            name: The annotation's file name, path or image id.
            split: The image's split, or "". It disambiguates files with the same stem.
            annotated_size: The annotation's width and height in pixels, if it has them.

        Raises:
            WorkbenchError: Several files match equally well.
        """
        if not self.paths_by_stem:
            return None
        name = normalize_path(name)
        if (name, split) in self._excluded_requests:
            return None
        stem = self._resolve_stem(name)
        paths = self.paths_by_stem.get(stem)
        if not paths:
            return None
        if len(paths) > 1:
            paths = self._match_longest_suffix(name, stem)
            paths = [path for path in paths if split in self._get_relative_path(path)] or paths
        if len(paths) > 1:
            raise WorkbenchError(
                f"Several image files could be {name}: {format_list(paths)}. "
                "Select one directory with --images."
            )
        self._requests_by_path[paths[0]].append((name, split))
        size = annotated_size if self.orientation == "auto" else None
        return PhotoFile(paths[0], self.orientation == "upright", size)

    def exclude_substitutes(self) -> bool:
        """Stop resolving an image whose file is missing to another image's file of the same stem.

        Of the previous requests that resolved to one file, a request is excluded if it names
        another directory while some request names the file's directory, or if its split has its
        own image directory while the file is in that of another requesting split.

        Returns:
            Whether any request was excluded, in which case the annotations must be read again.
        """
        for path, requests in self._requests_by_path.items():
            if len(requests) == 1:
                continue
            directories = self._get_relative_path(path).split("/")[:-1]
            depths = [_count_shared_directories(name, directories) for name, _ in requests]
            file_split = infer_directory_split(directories)
            is_requested_by_file_split = any(split == file_split for _, split in requests)
            for (name, split), depth in zip(requests, depths, strict=True):
                names_other_directory = depth < min(name.count("/"), max(depths))
                is_from_other_split = is_requested_by_file_split and split != file_split
                if names_other_directory or (
                    not depth and is_from_other_split and split in self._splits_with_directory
                ):
                    self._excluded_requests.add((name, split))
        return bool(self._excluded_requests)

    @cached_property
    def _splits_with_directory(self) -> set[str | None]:
        """The splits that have their own directory of images."""
        parents = {os.path.dirname(path) for paths in self.paths_by_stem.values() for path in paths}
        relative_parents = map(self._get_relative_path, parents)
        return {infer_directory_split(parent.split("/")) for parent in relative_parents}

    def _resolve_stem(self, name: str) -> str:
        """Return the index key of a normalized name. A name such as "a.left" may be a stem."""
        base_name = name.rpartition("/")[2]
        if base_name in self.paths_by_stem and not base_name.endswith(tuple(IMAGE_SUFFIXES)):
            return base_name
        stem = get_stem(base_name)
        return stem if stem in self.paths_by_stem else base_name

    def _match_longest_suffix(self, name: str, stem: str) -> list[str]:
        """Return the files of `stem` that share the longest trailing subpath with `name`."""
        # Indexed, because every directory of a video dataset has its own 0001.jpg.
        if stem not in self._suffix_indices:
            self._suffix_indices[stem] = defaultdict(list)
            for path in self.paths_by_stem[stem]:
                for suffix in _list_lookup_keys(self._get_relative_path(path), stem):
                    self._suffix_indices[stem][suffix].append(path)
        paths_by_suffix = self._suffix_indices[stem]
        keys = _list_lookup_keys(name, stem)
        return next(paths_by_suffix[key] for key in keys if key in paths_by_suffix)

    def _get_relative_path(self, path: str) -> str:
        return normalize_path(path[len(str(self.directory)) :])


def _count_shared_directories(name: str, directories: list[str]) -> int:
    """Return how many of the innermost directories of the path `name` equal `directories`."""
    count = 0
    for named, actual in zip(reversed(name.split("/")[:-1]), reversed(directories), strict=False):
        if named != actual:
            break
        count += 1
    return count


def _list_lookup_keys(path: str, stem: str) -> list[str]:
    """Return the trailing subpaths with and without the extension: b/c.jpg, b/c, c.jpg, c."""
    keys = []
    for suffix in list_path_suffixes(path):
        keys += [suffix, suffix[: suffix.rfind("/") + 1] + stem]
    return keys
