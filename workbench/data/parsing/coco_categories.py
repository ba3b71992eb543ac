"""Merging the category lists of several COCO files into one vocabulary."""

from workbench.common.errors import WorkbenchError
from workbench.data.matching import normalize_id
from workbench.data.parsing.coco_schema import BACKGROUND_NAMES, CocoCategory
from workbench.data.parsing.fields import IdMapping
from workbench.data.vocabulary import normalize_spelling


def index_categories(categories: list[CocoCategory], used_ids: set[str]) -> dict[str, str]:
    """Return one file's category names by id, in the order of the ids.

    Args:
        categories: The file's categories.
        used_ids: The ids that annotations refer to. A background category that is not among them
            is omitted.

    Raises:
        WorkbenchError: One id has two names.
    """
    used_ids = set(map(normalize_id, used_ids))
    names_by_id: dict[str, str] = {}
    for category in categories:
        name = names_by_id.setdefault(normalize_id(category["id"]), category["name"])
        if name != category["name"]:
            raise WorkbenchError(
                f"The category id {category['id']} is both {name!r} and {category['name']!r}."
            )
    sorted_categories = sorted(categories, key=lambda entry: (len(entry["id"]), entry["id"]))
    return {
        category["id"]: category["name"]
        for category in sorted_categories
        if normalize_id(category["id"]) in used_ids
        or normalize_spelling(category["name"]) not in BACKGROUND_NAMES
    }


def merge_categories(
    record_kind: str, names_by_file: list[dict[str, str]]
) -> tuple[list[str], list[IdMapping[int]]]:
    """Merge the categories of several files by name, since each file may use its own ids.

    Args:
        record_kind: "category" or "predicate", for error messages.
        names_by_file: The result of `index_categories` for each file.

    Returns:
        The distinct names, and for each file the vocabulary index (from 1) by category id.
    """
    names_by_key: dict[str, str] = {}
    for names_by_id in names_by_file:
        for name in names_by_id.values():
            names_by_key.setdefault(normalize_spelling(name), name)
    index_by_key = {key: index for index, key in enumerate(names_by_key, 1)}
    indices_by_file = []
    for names_by_id in names_by_file:
        entries = [
            (key, index_by_key[normalize_spelling(name)]) for key, name in names_by_id.items()
        ]
        indices_by_file.append(IdMapping(record_kind, entries))
    return list(names_by_key.values()), indices_by_file
