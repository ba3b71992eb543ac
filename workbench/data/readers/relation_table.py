"""CSV tables with one relation per row, such as Open Images' relationship files."""

import re
from collections import Counter
from contextlib import suppress
from itertools import compress
from pathlib import Path

import numpy as np

from workbench.common.errors import WorkbenchError
from workbench.common.ragged import Array
from workbench.data.dataset import Dataset
from workbench.data.diagnostics import Diagnostics
from workbench.data.images.files import PhotoFile
from workbench.data.images.index import ImageIndex
from workbench.data.matching import (
    get_stem,
    infer_split,
    normalize_id,
)
from workbench.data.parsing.arrays import stack_rows
from workbench.data.parsing.class_codes import CLASS_FILE_PATTERN, PREDICATE_FILE_PATTERN, CodeNames
from workbench.data.parsing.columns import RelationTableHeader
from workbench.data.parsing.fields import (
    add_error_context,
)
from workbench.data.parsing.rows import RelationRows
from workbench.data.parsing.text_columns import TextColumn, find_first_rows
from workbench.data.readers.base import (
    FALLBACK_PRIORITY,
    READERS,
    DatasetDirectory,
    DatasetReader,
    ReadOptions,
    assign_split_file,
)
from workbench.data.readers.builder import ImageRecord, assemble_dataset
from workbench.data.readers.image_sizes import correct_image_sizes
from workbench.data.readers.table_annotations import concatenate_annotations, extract_annotations

TABLE_PATTERNS = "*.csv", "*.tsv"
SELECTED_TABLE_PATTERNS = *TABLE_PATTERNS, "*.txt", "*.tab"
NOMINAL_IMAGE_SIZE = 1000, 1000  # For normalized boxes of an image whose size is unknown.
NOMINAL_SIZE_MESSAGE = (
    "Images with normalized boxes and no file or size, assumed to be "
    f"{NOMINAL_IMAGE_SIZE[0]}×{NOMINAL_IMAGE_SIZE[1]} pixels"
)
_PATH_CHARACTER_PATTERN = re.compile(r"[./\\]")
_SCIENTIFIC_NOTATION_PATTERN = re.compile(r"\d([.,]\d+)?E\+\d\d", re.IGNORECASE)


@READERS.register_entry("table")
class RelationTableReader(DatasetReader):
    """Reads one CSV table for each split, or one table with a split column."""

    priority = 50
    expected_files = "a CSV table of relations"
    has_open_vocabulary = True

    def get_priority(self, directory: DatasetDirectory) -> int:
        """Rank a directory last if none of its tables has box columns."""
        if directory.selected_file:
            return self.priority
        for path in _find_table_files(directory):
            # Latin-1 decodes any ASCII header, whatever the file's encoding is.
            if RelationTableHeader.from_file(path, "latin-1").has_box_columns:
                return self.priority
        return FALLBACK_PRIORITY

    def detect_format(self, directory: DatasetDirectory) -> bool:
        """Return whether the selected file, or any file of the directory, is a CSV file."""
        return bool(_find_table_files(directory))

    def read_dataset(
        self, directory: DatasetDirectory, image_index: ImageIndex, options: ReadOptions
    ) -> Dataset:
        """Read every table. An object is a distinct class and box in one image."""
        diagnostics = Diagnostics()
        headers = _read_headers(directory, options.encoding)
        paths = [header.path for header in headers.values()]
        other_paths = [
            path for path in directory.find_entries(*TABLE_PATTERNS) if path not in paths
        ]
        classes = CodeNames(other_paths, CLASS_FILE_PATTERN, options.encoding, diagnostics)
        predicates = CodeNames(other_paths, PREDICATE_FILE_PATTERN, options.encoding, diagnostics)
        for path in _find_table_files(directory):
            if path not in (*paths, *classes.paths, *predicates.paths):
                is_missing_split = infer_split(path.stem) not in (None, *headers)
                add_message = diagnostics.add_warning if is_missing_split else diagnostics.add_note
                add_message("Tables without box columns, skipped", path.name)

        images: list[ImageRecord] = []
        tables = []
        for split, header in headers.items():
            if len(headers) > 1:
                diagnostics.message_suffix = f" ({header.path.relative_to(directory.path)})"
            rows = RelationRows.from_header(header, options.encoding, diagnostics)
            with add_error_context(header.path):
                row_image_indices = _add_images(images, rows, split, image_index, diagnostics)
            boxes = _scale_boxes(rows, images, row_image_indices)
            tables.append(
                extract_annotations(
                    rows, boxes, row_image_indices, classes, predicates, diagnostics
                )
            )
            diagnostics.message_suffix = ""
        name = paths[0].stem if directory.selected_file in paths else directory.name
        with add_error_context(paths[0] if len(paths) == 1 else directory.path):
            annotations = concatenate_annotations(tables)
            dataset = assemble_dataset(name, "table", images, annotations, diagnostics)
            return correct_image_sizes(dataset, options)


def _find_table_files(directory: DatasetDirectory) -> list[Path]:
    """Return the selected file, or else the tables of the directory and its split directories."""
    if directory.selected_file:
        is_table = directory.is_file_selected(*SELECTED_TABLE_PATTERNS)
        return [directory.selected_file] if is_table else []
    paths = directory.find_entries(*TABLE_PATTERNS)
    for entry in directory.entries:
        if infer_split(entry.name) and entry.is_dir():
            paths += DatasetDirectory(entry).find_entries(*TABLE_PATTERNS)
    return paths


def _read_headers(directory: DatasetDirectory, encoding: str) -> dict[str, RelationTableHeader]:
    """Return the header of each relation table, by the split that its path gives."""
    candidates = [
        RelationTableHeader.from_file(path, encoding) for path in _find_table_files(directory)
    ]
    headers = [header for header in candidates if header.has_box_columns]
    if not headers:  # `check_columns` reports what the most likely table lacks.
        headers = [max(candidates, key=_rank_header)]
    paths: dict[str, Path] = {}
    header_by_split = {}
    for header in headers:
        header.check_columns()
        parent = header.path.parent
        directory_split = infer_split(parent.name) if parent != directory.path else None
        split = infer_split(header.path.stem) or directory_split or "train"
        assign_split_file(paths, split, header.path)
        header_by_split[split] = header
    return header_by_split


def _rank_header(header: RelationTableHeader) -> tuple[int, bool]:
    return len(header.column_indices), infer_split(header.path.stem) is not None


def _add_images(
    images: list[ImageRecord],
    rows: RelationRows,
    default_split: str,
    image_index: ImageIndex,
    diagnostics: Diagnostics,
) -> Array:
    """Append the table's images to `images`.

    Returns:
        Each row's image index. It is -1 for a comment row, which has no image file and no box.
    """
    id_cells = rows.texts["image"] if any(rows.texts["image"].values) else rows.texts["file"]
    row_names = id_cells.map_values(normalize_id)
    has_box = rows.is_complete.any(1)
    rows.check_rows(has_box & ~row_names.test_values(), "it names no image")
    if "+" in "".join(row_names.values):
        _check_ids_are_exact(rows, row_names)
    folded_names = row_names.map_values(str.casefold)
    codes = folded_names.codes
    names = row_names.list_cells(find_first_rows(codes, len(folded_names.values)))

    annotated_splits = _list_common_cells(rows, codes, _parse_splits(rows), "split")
    splits = [split or default_split for split in annotated_splits]
    size_rows = rows.find_common_rows(codes, rows.image_sizes, "size")
    sizes: list[tuple[float, float] | None] = [None] * len(names)
    sized_codes = np.flatnonzero(size_rows >= 0)
    annotated_sizes = rows.image_sizes[size_rows[sized_codes]].tolist()
    for code, (width, height) in zip(sized_codes.tolist(), annotated_sizes, strict=True):
        sizes[code] = width, height
    file_names = _list_common_cells(rows, codes, rows.texts["file"], "file")
    files: list[PhotoFile | None] = [None] * len(names)
    if image_index.paths_by_stem:
        requests = zip(file_names, names, splits, sizes, strict=True)
        files = [
            image_index.find_image(file_name or name, split, size)
            for file_name, name, split, size in requests
        ]

    is_kept = np.bincount(codes[has_box], minlength=len(names)) > 0
    is_kept |= np.fromiter(map(bool, files), bool, len(files))
    kept_codes = np.flatnonzero(is_kept).tolist()
    if any(annotated_splits):
        diagnostics.add_cases(
            f"Images without a split, assigned to {default_split}",
            [names[code] for code in kept_codes if not annotated_splits[code]],
        )
    default_size = 0, 0
    if rows.is_normalized:
        default_size = NOMINAL_IMAGE_SIZE
        sizes = [
            size or (_read_image_size(file) if file else None)
            for size, file in zip(sizes, files, strict=True)
        ]
        diagnostics.add_cases(
            NOMINAL_SIZE_MESSAGE, [names[code] for code in kept_codes if not sizes[code]]
        )
    image_indices = np.where(is_kept, len(images) + is_kept.cumsum() - 1, -1)
    image_sizes = [size or default_size for size in sizes]
    records = zip(_choose_image_ids(names), splits, image_sizes, files, file_names, strict=True)
    images += map(ImageRecord._make, compress(records, is_kept.tolist()))
    return image_indices[codes]


def _check_ids_are_exact(rows: RelationRows, names: TextColumn) -> None:
    rounded_rows = np.flatnonzero(names.test_values(_SCIENTIFIC_NOTATION_PATTERN.fullmatch))
    if len(rounded_rows):
        raise WorkbenchError(
            f"{rows.format_location(int(rounded_rows[0]))}: a spreadsheet has rounded the id "
            f"{names.list_cells(rounded_rows[:1])[0]}. Format that column as text."
        )


def _choose_image_ids(names: list[str]) -> list[str]:
    """Return each name's stem, or the whole name if another has the same stem in any case."""
    if not _PATH_CHARACTER_PATTERN.search("".join(names)):
        return names
    stems = list(map(get_stem, names))
    stem_counts = Counter(map(str.casefold, stems))
    return [
        stem if stem_counts[stem.casefold()] == 1 else name
        for stem, name in zip(stems, names, strict=True)
    ]


def _list_common_cells(
    rows: RelationRows, image_codes: Array, column: TextColumn, name: str
) -> list[str]:
    """Return the text that the rows of each image share, or "" if all leave it empty."""
    if not any(column.values):
        return [""] * (image_codes.max(initial=-1) + 1)
    values = (column.codes + 1) * column.test_values()
    common_rows = rows.find_common_rows(image_codes, values[:, None], name)
    cells = zip(column.list_cells(common_rows), common_rows.tolist(), strict=True)
    return [cell if row >= 0 else "" for cell, row in cells]


def _parse_splits(rows: RelationRows) -> TextColumn:
    """Return each row's split, or "" for an empty cell."""
    cells = rows.texts["split"]
    splits = cells.map_values(lambda cell: infer_split(cell) or "")
    is_unknown = cells.test_values() & ~splits.test_values()
    rows.check_rows(is_unknown, "its split is none of train, val and test")
    return splits


def _read_image_size(file: PhotoFile) -> tuple[int, int] | None:
    """Return the file's width and height, or None if it is unreadable."""
    with suppress(WorkbenchError):
        return file.get_size(file.read_header())
    return None


def _scale_boxes(rows: RelationRows, images: list[ImageRecord], row_image_indices: Array) -> Array:
    """Return the (N, 2, 4) boxes of `rows` in pixels."""
    if not (rows.is_normalized and images):
        return rows.boxes
    sizes = stack_rows((image.size for image in images), float, 2)
    scales = np.tile(sizes.T.take(row_image_indices, 1), (2, 1))
    return rows.boxes * scales.T[:, None]
