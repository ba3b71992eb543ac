"""Temporary disk storage for predictions, since a split's predicate scores can exceed memory."""

import os
import pickle
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from tempfile import SpooledTemporaryFile, gettempdir
from typing import Any

import numpy as np

from workbench.common.errors import WorkbenchError
from workbench.data.graphs import SceneGraphs
from workbench.decision.predictions import Predictions

MAX_MEMORY_BYTES = 32 << 20  # a smaller spool stays in memory


class SpoolFile:
    """Pickled values in an unnamed temporary file, which only this process can access."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(MAX_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append_value(self, value: object) -> int:
        """Append `value`, and return its byte offset."""
        offset = self._file.seek(0, os.SEEK_END)
        try:
            self._file.write(pickle.dumps(value))
            self._file.flush()
        except OSError as error:
            raise WorkbenchError(
                f"Cannot write the predictions to a temporary file in {gettempdir()}: "
                f"{error.strerror}. Free some disk space, or set TMPDIR to another directory."
            ) from None
        return offset

    def read_value(self, offset: int) -> Any:
        """Read the value at an offset that `append_value` returned."""
        self._file.seek(offset)
        return pickle.load(self._file)


@dataclass(eq=False, repr=False)
class SpooledPredictions(Mapping[str, Predictions]):
    """Each image's predictions by its id. Only the boxes stay in memory.

    Attributes:
        spool: Holds the pairs and their scores.
        objects: The boxes and labels, by image id.
        offsets: The byte offset in `spool`, by image id.
        mask_offsets: The same for the encoded masks, for the images that have them.
        is_triplet_list: Whether any image is a triplet list. Then the empty ones are too.
    """

    spool: SpoolFile = field(default_factory=SpoolFile)
    objects: dict[str, SceneGraphs] = field(default_factory=dict)
    offsets: dict[str, int] = field(default_factory=dict)
    mask_offsets: dict[str, int] = field(default_factory=dict)
    is_triplet_list: bool = False

    def add_image(self, predictions: Predictions, masks: Any = None) -> None:
        """Add or replace the predictions of one image, with the encoded masks of its boxes."""
        [image_id] = predictions.objects.ids
        arrays: tuple[Any, ...]
        if predictions.is_triplet_list:  # only one score of each row is not 0
            relations = np.column_stack([predictions.pairs, predictions.predicates])
            predicate_count = predictions.predicate_scores.shape[1]
            arrays = relations, predictions.best_predicate_scores, predicate_count
        else:
            arrays = predictions.pairs, predictions.predicate_scores, predictions.background
        self.objects[image_id] = predictions.objects
        self.offsets[image_id] = self.spool.append_value((predictions.is_triplet_list, arrays))
        self.is_triplet_list |= predictions.is_triplet_list
        if masks is not None and len(predictions.objects.boxes):
            self.mask_offsets[image_id] = self.spool.append_value(masks)

    def read_masks(self, image_id: str) -> Any:
        """Return the masks that `add_image` was given for an image, or None."""
        offset = self.mask_offsets.get(image_id)
        return None if offset is None else self.spool.read_value(offset)

    def __getitem__(self, image_id: str) -> Predictions:
        has_compact_rows, arrays = self.spool.read_value(self.offsets[image_id])
        if has_compact_rows:
            return Predictions.from_triplets(self.objects[image_id], *arrays)
        pairs, scores, background = arrays
        return Predictions(self.objects[image_id], pairs, scores, background, self.is_triplet_list)

    def __contains__(self, image_id: object) -> bool:
        return image_id in self.offsets

    def __iter__(self) -> Iterator[str]:
        return iter(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets)
