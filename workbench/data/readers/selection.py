"""Format detection: selecting the registered reader for a directory or file."""

from workbench.common.errors import WorkbenchError
from workbench.common.registry import Hyperparameters
from workbench.data.constants import RECIPE_SUFFIX

# Importing a module registers its reader.
from workbench.data.readers import (  # noqa: F401
    coco,
    gqa,
    gqa200,
    hoi,
    open_images,
    per_image,
    psg,
    relation_table,
    reltr,
    vg150,
    visual_genome,
    vrd,
)
from workbench.data.readers.base import READERS, DatasetDirectory, DatasetReader
from workbench.data.readers.recipe import check_recipe_name

WORKBOOK_PATTERNS = "*.xlsx", "*.xls", "*.ods", "*.numbers"
# Files without relations that select the dataset in their directory, in these formats.
_AUXILIARY_PATTERNS = (
    vg150.DICTIONARY_PATTERN,
    visual_genome.OBJECTS_PATTERN,
    visual_genome.IMAGE_DATA_PATTERN,
)
_AUXILIARY_FILE_FORMATS = "vg150", "vrd", "visual_genome"


def select_reader(
    directory: DatasetDirectory, hyperparameters: Hyperparameters | None = None
) -> DatasetReader:
    """Return the reader with the highest priority that detects its format.

    If the directory has files of several formats, its selected file decides. `hyperparameters` are
    those of `ReadOptions`.

    Raises:
        WorkbenchError: No reader detects its format, or the selected file is a spreadsheet
            workbook or a misnamed recipe.
    """
    check_recipe_name(directory.selected_file)
    is_auxiliary_file = directory.is_file_selected(*_AUXILIARY_PATTERNS)
    is_workbook = directory.is_file_selected(*WORKBOOK_PATTERNS)
    names = [name for name in READERS if name not in READERS.builtin_entries]
    if is_auxiliary_file and not coco.is_scene_graph_file_selected(directory):
        names += _AUXILIARY_FILE_FORMATS
    elif not is_workbook:
        names += READERS.builtin_entries
    readers = [READERS.bind_entry(name, hyperparameters or {})() for name in names]
    readers.sort(key=lambda reader: -reader.get_priority(directory))
    for reader in readers:
        if reader.detect_format(directory):
            return reader
    if is_workbook:
        raise WorkbenchError(
            f"{directory.selected_file} is a workbook. Save its sheet as CSV UTF-8."
        )
    raise WorkbenchError(_format_detection_error(directory))


def _format_detection_error(directory: DatasetDirectory) -> str:
    dictionary_path = directory.find_entry(vg150.DICTIONARY_PATTERN)
    if dictionary_path and not directory.find_entry(vg150.HDF5_PATTERN):
        return (
            f"{dictionary_path} is only a vocabulary, with no scene graphs. The VG150 format also "
            "needs VG-SGG*.h5 and image_data.json in the same directory."
        )
    reader_classes = sorted(READERS.values(), key=lambda reader_class: -reader_class.priority)
    expected_files = ", ".join(reader_class.expected_files for reader_class in reader_classes)
    return (
        f"{directory.selected_file or directory.path} is in no known format. Expected "
        f"{expected_files}, or a recipe whose name ends in {RECIPE_SUFFIX}."
    )
