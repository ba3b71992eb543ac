"""A disk cache of `Evidence` with a size budget, for views that read it repeatedly."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from workbench.common.cache import CacheDirectory
from workbench.common.errors import WorkbenchError
from workbench.common.files import read_json, write_json
from workbench.common.fingerprints import compute_fingerprint
from workbench.common.weights import Weights, read_tensors, write_weights
from workbench.data.graphs import SceneGraphs
from workbench.evidence.evidence import Evidence

DEFAULT_BUDGET_BYTES = 8 << 30  # for all evidence of a run
MAX_BRANCH_COUNT = 8  # of any model
OBJECT_COLUMNS = ("box_counts", "boxes", "labels", "scores")
INDEX_FILENAME = "index.json"


def select_within_budget(box_counts: np.ndarray, predicate_count: int, budget: int) -> np.ndarray:
    """Select all images if their evidence fits in `budget` bytes, and otherwise a seeded sample.

    Args:
        box_counts: (B,) the number of boxes of each image.
        predicate_count: The number of predicates, including the background.
        budget: The size limit in bytes. At least one image is selected.

    Returns:
        The indices of the selected images, in ascending order.
    """
    order = np.random.default_rng(0).permutation(len(box_counts))
    bytes_per_pair = MAX_BRANCH_COUNT * predicate_count * 4 + 16  # float32 logits, int64 indices
    image_bytes = box_counts**2 * bytes_per_pair + 4096
    cumulative_bytes = image_bytes[order].cumsum()
    image_count = int(np.searchsorted(cumulative_bytes, budget, "right"))
    return np.sort(order[: max(1, image_count)])


class StoredEvidence:
    """The `Evidence` of a split, stored as one safetensors shard per batch.

    Iterate for (targets, evidence) of each batch, or index by image id. If a file is missing or
    damaged, the evidence is computed again.

    Args:
        directory: The store's directory, named by a fingerprint. Its siblings share the budget.
        targets: The annotated images.
        is_sampled: Whether `targets` is a sample of the split.
        compute_evidence: Runs the model, and yields the evidence of consecutive batches.
        budget: The size in bytes above which the least recently opened siblings are deleted.
    """

    def __init__(
        self,
        directory: Path,
        targets: SceneGraphs,
        is_sampled: bool,
        compute_evidence: Callable[[SceneGraphs], Iterator[Evidence]],
        budget: int = DEFAULT_BUDGET_BYTES,
    ) -> None:
        self.directory = directory
        self.targets = targets
        self.is_sampled = is_sampled
        self._compute_evidence = compute_evidence
        self._budget = budget
        self._index = self._open_store()
        self._shard_offsets = np.cumsum([0, *self._index["images"]])
        self._read_cached_shard = lru_cache(maxsize=2)(self._read_shard)

    def __iter__(self) -> Iterator[tuple[SceneGraphs, Evidence]]:
        for shard_index in range(len(self._shard_offsets) - 1):
            yield self._get_shard_targets(shard_index), self._read_shard(shard_index)

    def __contains__(self, image_id: str) -> bool:
        return image_id in self.targets.index_by_id

    def __getitem__(self, image_id: str) -> Evidence:
        image_index = self.targets.resolve_indices(image_id)[0]
        shard_index = int(np.searchsorted(self._shard_offsets, image_index, "right")) - 1
        return self._read_cached_shard(shard_index)[image_id]

    def _open_store(self, required_path: Path | None = None) -> dict[str, Any]:
        """Return the index. Write the store first, unless it and `required_path` are intact."""

        def read_verified_index(directory: Path) -> dict[str, Any]:
            if required_path:
                read_tensors(required_path)
            return _read_index(directory)

        cache = CacheDirectory(self.directory.parent)
        key = self.directory.name
        with cache.acquire_lock():
            index = cache.read_entry(key, read_verified_index)
            if index is None:
                with cache.write_entry(key) as temporary_directory:
                    _write_shards(temporary_directory, self._compute_evidence(self.targets))
                index = _read_index(self.directory)
            cache.evict_entries(self._budget, key)
        return index

    def _read_shard_tensors(self, shard_index: int) -> Weights:
        path = self.directory / f"{shard_index}.safetensors"
        try:
            return read_tensors(path)
        except WorkbenchError:  # damaged, or evicted by a newer store
            if self._open_store(path) != self._index:
                raise WorkbenchError(
                    f"{self.directory} was recomputed with other batch sizes. Open the view again."
                ) from None
        return read_tensors(path)

    def _get_shard_targets(self, shard_index: int) -> SceneGraphs:
        start, stop = self._shard_offsets[shard_index : shard_index + 2]
        return self.targets[start:stop]

    def _read_shard(self, shard_index: int) -> Evidence:
        tensors = self._read_shard_tensors(shard_index)
        columns = [tensors.pop(name).numpy() for name in OBJECT_COLUMNS]
        objects = self._get_shard_targets(shard_index).replace_boxes(*columns)
        pairs = tensors.pop("pairs").numpy()
        untrained = tensors.pop("untrained").numpy()
        counts = tensors.pop("counts").numpy() if "counts" in tensors else None
        fusion, sigmoid = self._index["fusion"], self._index["sigmoid"]
        return Evidence(objects, pairs, tensors, fusion, sigmoid, untrained, counts)


def _read_index(directory: Path) -> dict[str, Any]:
    path = directory / INDEX_FILENAME
    index = read_json(path, dict[str, Any])
    if index.pop("checksum", None) != compute_fingerprint(index):
        raise WorkbenchError(f"{path} is damaged: its checksum does not match.")
    return index


def _write_shards(directory: Path, batches: Iterator[Evidence]) -> None:
    image_counts = []
    for shard_index, evidence in enumerate(batches):
        arrays = {name: getattr(evidence.objects, name) for name in OBJECT_COLUMNS}
        arrays |= {"pairs": evidence.pairs, "untrained": evidence.untrained}
        if evidence.counts is not None:
            arrays["counts"] = evidence.counts
        tensors = {name: torch.tensor(array) for name, array in arrays.items()}
        write_weights(directory / f"{shard_index}.safetensors", tensors | evidence.branches)
        image_counts.append(len(evidence.objects))
    index = {"images": image_counts, "fusion": evidence.fusion, "sigmoid": evidence.sigmoid}
    write_json(directory / INDEX_FILENAME, index | {"checksum": compute_fingerprint(index)})
