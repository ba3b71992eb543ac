"""Dataset diagnostics: the counters of the readers, and the checks behind `Dataset.stats`."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from workbench.common.errors import WorkbenchError, format_list
from workbench.common.progress import create_progress_bar
from workbench.common.ragged import compute_pair_keys, find_unique_rows
from workbench.data.graphs import SceneGraphs
from workbench.data.images.files import READ_ERROR_PREFIX, PhotoFile
from workbench.data.images.sizes import format_size_mismatch

ROTATED_MESSAGE = "Images rotated upright by their EXIF orientation"
UNROTATED_MESSAGE = (
    "Images used as stored, despite an EXIF rotation that --orientation upright would apply"
)
SCALED_MESSAGE = (
    "Image files whose size differs from the annotation. Their boxes are rescaled; if they are "
    "already in the file's pixels, pass --sizes photos"
)


class Diagnostics:
    """A collector of dropped, repaired or anomalous records, grouped by message.

    Attributes:
        cases: The affected records, such as image ids, by message.
        message_suffix: Text that is appended to new messages, to name the file being read.
    """

    def __init__(self) -> None:
        self.cases: dict[str, list[object]] = defaultdict(list)
        self.message_suffix = ""
        self._warning_messages: set[str] = set()

    def add_note(self, message: str, case: object) -> None:
        """Count one case of `message`."""
        self.cases[message + self.message_suffix].append(case)

    def add_warning(self, message: str, case: object) -> None:
        """Count one case of a message that also qualifies every score on this data."""
        self._warning_messages.add(message + self.message_suffix)
        self.add_note(message, case)

    def add_cases(self, message: str, cases: Sequence[object], is_warning: bool = True) -> None:
        """Count any number of cases of a warning or of a note."""
        if cases:
            (self.add_warning if is_warning else self.add_note)(message, cases[0])
            self.cases[message + self.message_suffix] += cases[1:]

    @property
    def notes(self) -> tuple[str, ...]:
        """Each message with its count and its first five distinct cases."""
        return tuple(self._format_note(message) for message in self.cases)

    @property
    def warnings(self) -> tuple[str, ...]:
        """The subset of `notes` that qualifies a score."""
        messages = [message for message in self.cases if message in self._warning_messages]
        return tuple(self._format_note(message) for message in messages)

    def _format_note(self, message: str) -> str:
        cases = self.cases[message]
        return f"{message}: {len(cases):,} ({format_list(dict.fromkeys(cases), 5)})."


def check_annotations(graphs: SceneGraphs) -> list[str]:
    """Return notes on unusual relations and on missing or shared image files. No file is read."""
    relations = graphs.relations.copy()
    # Object rows relative to the image keep the keys of the rows small.
    relations[:, 1] -= graphs.box_offsets[graphs.relation_image_indices]
    unique_relations = find_unique_rows(relations)
    _, predicate_counts = np.unique(compute_pair_keys(unique_relations), return_counts=True)
    is_self_relation = graphs.relations[:, 0] == graphs.relations[:, 1]
    has_no_relation = graphs.relation_counts == 0
    counts = {
        "Images without a relation, neither trained on nor scored": has_no_relation.sum(),
        "Relations of a box with itself, scored but not trained on": is_self_relation.sum(),
        "Repeated relations, all scored": len(relations) - len(unique_relations),
        "Pairs with several predicates, of which training samples one": np.sum(
            predicate_counts > 1
        ),
    }
    notes = [f"{message}: {count:,}." for message, count in counts.items() if count]

    has_image = graphs.has_image
    if has_image.any() and not has_image.all():
        notes.append(f"Images whose file was not found: {format_list(graphs.ids[~has_image])}.")
    path_counts = Counter(image.path for image in graphs.images if isinstance(image, PhotoFile))
    if shared := [f"{path} for {count} images" for path, count in path_counts.items() if count > 1]:
        notes.append(
            "Files that were matched to several images, whose own files may be missing: "
            f"{len(shared):,} ({format_list(shared, 5)})."
        )
    return notes


def check_images(graphs: SceneGraphs, open_files: bool) -> tuple[str, ...]:
    """Return notes on boxes outside their image, and on unreadable, rotated and resized files.

    Args:
        graphs: The images to check.
        open_files: Read the header of each file. Otherwise, only the annotated sizes are used.
    """
    diagnostics = Diagnostics()
    sizes = graphs.sizes.copy()
    file_indices = [
        index
        for index, image in enumerate(graphs.images)
        if open_files and isinstance(image, PhotoFile)
    ]
    for index in create_progress_bar(file_indices, "Checking images"):
        image = graphs.images[index]
        image_id = graphs.ids[index]
        try:
            header = image.read_header(check_complete=True)
        except WorkbenchError as error:
            reason = str(error).removeprefix(READ_ERROR_PREFIX).rstrip(".")
            diagnostics.add_note("Unreadable image files", reason)
            continue
        if header.transpose is not None:
            is_rotated = image.applies_transpose(header)
            diagnostics.add_note(ROTATED_MESSAGE if is_rotated else UNROTATED_MESSAGE, image_id)
        file_size = image.get_size(header)
        if not sizes[index].all():
            sizes[index] = file_size
        elif tuple(sizes[index]) != file_size:
            mismatch = format_size_mismatch(image_id, sizes[index], file_size)
            diagnostics.add_note(SCALED_MESSAGE, mismatch)

    image_limits = np.where(sizes.all(1, keepdims=True), sizes, np.inf)
    box_limits = image_limits[graphs.box_image_indices]
    is_outside = (graphs.boxes[:, :2] < 0) | (graphs.boxes[:, 2:] > box_limits + 0.01)
    outside_indices = graphs.box_image_indices[is_outside.any(1)]
    for image_id in graphs.ids[outside_indices]:
        diagnostics.add_note("Boxes that exceed the image bounds, not clipped", f"image {image_id}")
    return diagnostics.notes
