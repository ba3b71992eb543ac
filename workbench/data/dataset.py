"""`Dataset`: a vocabulary, and the scene graphs of each split."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from workbench.common.errors import WorkbenchError, format_list, resolve_choice
from workbench.common.fingerprints import compute_fingerprint
from workbench.common.ragged import Array
from workbench.data.constants import RECIPE_HINT
from workbench.data.diagnostics import Diagnostics, check_annotations, check_images
from workbench.data.duplicates import find_split_duplicates
from workbench.data.graphs import SceneGraphs
from workbench.data.vocabulary import Vocabulary

SPLITS = ("train", "val", "test")


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """An annotated scene graph dataset.

    `stored` holds the splits as they were read. `split` returns the images that training and
    evaluation use.

    Attributes:
        name: The name in tables and figures.
        vocabulary: The names of the class and predicate indices.
        stored: The graphs of any of the splits "train", "val" and "test".
        format: The file format that was read, or "memory" or "generated".
        path: The file or directory that was read.
        images: The image directory, if the images are not below `path`.
        validation_ids: The training images to hold out if there is no "val" split. By default,
            a tenth of them is held out.
        notes: Messages about the records that the reader dropped or repaired.
        truth: For generated data, the same images with their complete, noise-free relations.
        options: The keyword arguments of `load_dataset`.
        original_counts: The result of `counts` before vocabulary truncation or a new split.
        file_names: The image file name in the annotations, by split and image id.
        fingerprint_aliases: The fingerprint before the image sizes were corrected, by the
            fingerprint after. A corrected size does not change the annotations.
        warnings: The subset of `notes` that qualifies every score on this data.
        unoriented_ids: The images with an EXIF rotation whose boxes fit either orientation.
    """

    name: str
    vocabulary: Vocabulary
    stored: dict[str, SceneGraphs]
    format: str = "memory"
    path: Path | None = None
    images: Path | None = None
    validation_ids: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()
    truth: "Dataset | None" = None
    options: dict[str, Any] = field(default_factory=dict)
    original_counts: dict[str, dict[str, int]] | None = None
    file_names: dict[tuple[str, str], str] = field(default_factory=dict)
    fingerprint_aliases: dict[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    unoriented_ids: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for split, graphs in self.stored.items():
            resolve_choice("split", split, SPLITS)
            _validate_split(split, graphs, self.vocabulary)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(graphs):,} {split}" for split, graphs in self.stored.items())
        return f"Dataset({self.title}: {sizes} images)"

    @property
    def is_generated(self) -> bool:
        """Whether the data is synthetic."""
        return self.format == "generated"

    @property
    def title(self) -> str:
        """The name for tables and figures, which marks generated data as such."""
        return f"{self.name} (generated)" if self.is_generated else self.name

    def add_note(self, note: str) -> "Dataset":
        """Return a copy with `note` appended to `notes`."""
        return replace(self, notes=(*self.notes, note))

    def add_warning(self, warning: str) -> "Dataset":
        """Return a copy with a note that also qualifies every score on this data."""
        return replace(self, notes=(*self.notes, warning), warnings=(*self.warnings, warning))

    def add_diagnostics(self, diagnostics: Diagnostics) -> "Dataset":
        """Return a copy with the notes and warnings of `diagnostics` appended."""
        return replace(
            self,
            notes=self.notes + diagnostics.notes,
            warnings=self.warnings + diagnostics.warnings,
        )

    def split(self, name: str, unrelated: bool = False) -> SceneGraphs:
        """Return the images of a split that have a relation.

        Args:
            name: "train", "val" or "test". If no validation split is stored, "val" is held out
                from the training images.
            unrelated: Also return the stored images without a relation.

        Raises:
            WorkbenchError: If the result would be empty.
        """
        name = resolve_choice("split", name, SPLITS)
        if unrelated and (graphs := self.stored.get(name)):
            holds_out = name == "train" and not self.stored.get("val")
            excluded_ids = self.used_splits["val"].index_by_id if holds_out else {}
            return graphs[[image_id not in excluded_ids for image_id in graphs.ids]]
        if not len(self.used_splits[name]):
            available = ", ".join(split for split in SPLITS if len(self.used_splits[split]))
            message = (
                f"{self.title} has no {name} image with a relation. "
                f"Splits that do: {available or 'none'}."
            )
            if self.path and len(self.stored) == 1 and name not in self.stored:
                message += f" The option --test-share 0.2 divides the images. {RECIPE_HINT}"
            raise WorkbenchError(message)
        return self.used_splits[name]

    @property
    def held_out_ids(self) -> tuple[str, ...]:
        """The ids of the validation images."""
        return tuple(self.used_splits["val"].ids)

    @cached_property
    def used_splits(self) -> dict[str, SceneGraphs]:
        """The result of `split` for each name; empty where `split` raises."""
        splits = dict.fromkeys(SPLITS, SceneGraphs.create_empty())
        for name, graphs in self.stored.items():
            splits[name] = graphs[graphs.relation_counts > 0]
        if not len(splits["val"]):
            train = splits["train"]
            is_held_out = np.zeros(len(train), bool)
            is_held_out[self._select_validation_indices(train)] = True
            splits["train"] = train[~is_held_out]
            splits["val"] = train[is_held_out]
        return splits

    def _select_validation_indices(self, train: SceneGraphs) -> list[int]:
        if self.validation_ids is not None:
            indices = map(train.find_index, self.validation_ids)
            return [index for index in indices if index is not None]
        # Hashing the id selects the same tenth for every seed, file order and library version.
        order = np.argsort([compute_fingerprint(image_id) for image_id in train.ids])
        min_count = min(len(train) - 1, 1)
        return order[: max(len(train) // 10, min_count)].tolist()

    def get_file_names(self, split: str) -> dict[str, str]:
        """Return the image file names that the annotations give for `split`, by image id."""
        stored_split = split.lower() if self.stored.get(split.lower()) else "train"
        return {
            image_id: file_name
            for (image_split, image_id), file_name in self.file_names.items()
            if image_split == stored_split
        }

    def collect_seen_triplets(self) -> Array:
        """Return the (M, 3) `triplets` outside the test split, which are not zero-shot."""
        parts = [graphs for split, graphs in self.stored.items() if split != "test"]
        return SceneGraphs.concat(parts).triplets

    def remap_labels(self, vocabulary: Vocabulary, owner_name: str = "The model") -> "Dataset":
        """Return the same data with the indices of another vocabulary, matched by name.

        Args:
            vocabulary: The target vocabulary.
            owner_name: What `vocabulary` belongs to, for the error message.

        Raises:
            WorkbenchError: If `vocabulary` lacks a name of this dataset.
        """
        if vocabulary == self.vocabulary:
            return self
        index_maps = self.vocabulary.compute_index_maps(vocabulary, owner_name)
        stored = {split: graphs.remap_labels(*index_maps) for split, graphs in self.stored.items()}
        truth = self.truth and self.truth.remap_labels(vocabulary, owner_name)
        return replace(self, vocabulary=vocabulary, stored=stored, truth=truth)

    def compute_fingerprint(self, include_images: bool = False) -> str:
        """Return a hash of the vocabulary and the annotations.

        Args:
            include_images: Also hash the content of the image files, which reads each of them.
        """
        split_fingerprints = sorted(
            (split, graphs.compute_fingerprint(include_images))
            for split, graphs in self.stored.items()
        )
        fingerprint = compute_fingerprint(self.vocabulary, split_fingerprints)
        return self.fingerprint_aliases.get(fingerprint, fingerprint)

    def compute_legacy_fingerprint(self) -> str:
        """Return the fingerprint with images as version 0.2.0 computed it, from file metadata.

        Runs of that version store this value, and their directories are named after it.
        """
        split_fingerprints = sorted(
            (split, graphs.compute_legacy_fingerprint()) for split, graphs in self.stored.items()
        )
        return compute_fingerprint(self.vocabulary, split_fingerprints)

    def matches_image_fingerprint(self, fingerprint: str) -> bool:
        """Return whether `fingerprint` is this data's fingerprint with images, in any version."""
        if fingerprint == self.compute_legacy_fingerprint():
            return True
        return fingerprint == self.compute_fingerprint(include_images=True)

    def counts(self) -> dict[str, dict[str, int]]:
        """Return the numbers of "images", "boxes" and "relations" of each split in `stored`."""
        return {split: _count_records(graphs) for split, graphs in self.stored.items()}

    def stats(self, check_photos: bool = True) -> dict[str, Any]:
        """Summarize the dataset and check it for anomalies, as `workbench stats --json` does.

        Args:
            check_photos: Also read the header of every image file, and compare the files of
                different splits.

        Returns:
            The counts in the files ("splits") and as trained and evaluated on ("used"), the
            number of image files ("photos"), and the "notes", "warnings" and "duplicates".
        """
        all_graphs = SceneGraphs.concat(list(self.stored.values()))
        image_notes = check_images(all_graphs, open_files=check_photos)
        duplicates = self._find_duplicates(compare_files=check_photos)
        duplicate_notes = [
            f"Duplicates: images of the {first} split that are also in the {second} split"
            f"{', left out of training' if first == 'train' else ''}: "
            f"{len(ids):,} ({format_list(ids, 5)})."
            for (first, second), ids in duplicates.items()
        ]
        used_counts = {
            split: _count_records(graphs) for split, graphs in self.used_splits.items() if graphs
        }
        return {
            "dataset": self.title,
            "format": self.format,
            "classes": len(self.vocabulary.classes) - 1,
            "predicates": len(self.vocabulary.predicates) - 1,
            "splits": self.original_counts or self.counts(),
            "used": used_counts,
            "photos": {split: int(graphs.has_image.sum()) for split, graphs in self.stored.items()},
            "notes": [*self.notes, *duplicate_notes, *check_annotations(all_graphs), *image_notes],
            "warnings": list(self.warnings),
            "duplicates": [
                {"splits": list(splits), "count": len(ids), "ids": ids}
                for splits, ids in duplicates.items()
            ],
        }

    def _find_duplicates(self, compare_files: bool) -> dict[tuple[str, str], list[str]]:
        """Return the ids that each two used splits share, by annotation and by file content."""
        splits = self.used_splits
        if not compare_files:
            splits = {
                name: replace(graphs, images=np.full(len(graphs), None, object))
                for name, graphs in splits.items()
            }
        return find_split_duplicates(splits, self.vocabulary)


def _validate_split(split: str, graphs: SceneGraphs, vocabulary: Vocabulary) -> None:
    """Raise if `graphs` repeats an image id, or has a label outside `vocabulary`."""
    if len(graphs.index_by_id) < len(graphs):
        repeated_ids = [image_id for image_id, count in Counter(graphs.ids).items() if count > 1]
        raise WorkbenchError(f"The {split} split repeats the ids {format_list(repeated_ids)}.")
    is_unknown_class = (graphs.labels < 1) | (graphs.labels >= len(vocabulary.classes))
    is_unknown_predicate = graphs.relations[:, 2] >= len(vocabulary.predicates)
    for kind, image_indices in (
        ("class", graphs.box_image_indices[is_unknown_class]),
        ("predicate", graphs.relation_image_indices[is_unknown_predicate]),
    ):
        if len(image_indices):
            raise WorkbenchError(
                f"Image {graphs.ids[image_indices[0]]} of the {split} split has a {kind} that the "
                "vocabulary lacks."
            )


def _count_records(graphs: SceneGraphs) -> dict[str, int]:
    return {"images": len(graphs), "boxes": len(graphs.boxes), "relations": len(graphs.relations)}
