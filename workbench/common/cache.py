"""Disk caches: `CacheDirectory`, and the HDF5 `ArrayCache` that is built on it."""

import io
import logging
import math
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import h5py
import numpy as np
from filelock import FileLock, Timeout

from workbench.common import distributed
from workbench.common.errors import WorkbenchError, format_list
from workbench.common.files import TEMPORARY_NAME_PATTERN, get_cache_root, write_atomically
from workbench.common.fingerprints import compute_fingerprint
from workbench.common.progress import create_progress_bar
from workbench.common.ragged import Array

CacheEntry = dict[str, Array]
ComputeEntries = Callable[[list[int]], Iterable[CacheEntry]]  # from indices into a list of keys
FINGERPRINT_PATTERN = re.compile(r"[0-9a-f]{20}")
FORMAT_VERSION = 2
SHARD_SIZE = 128
MEMORY_BUDGET_BYTES = 512 << 20  # of entries that stay in memory once read
ENTRY_OVERHEAD_BYTES = 1024  # HDF5 metadata per entry
MAX_OPEN_SHARDS = 64
READ_ERRORS = OSError, RuntimeError, KeyError, ValueError, TypeError  # h5py, on a corrupt file
logger = logging.getLogger("workbench")


@dataclass(frozen=True)
class CacheDirectory:
    """A directory of entries by key, which any number of processes may share.

    It provides key lookup, locking, atomic writes and eviction. The caller defines the file format.

    Attributes:
        path: The directory, which is created by the first write or lock.
        suffix: What follows the key in an entry's file name, such as ".json". Without a suffix,
            an entry may be a directory.
    """

    path: Path
    suffix: str = ""

    def get_path(self, key: str) -> Path:
        """Return the path of an entry, which need not exist."""
        return self.path / f"{key}{self.suffix}"

    def list_keys(self, pattern: str = "*") -> list[str]:
        """Return the sorted keys of the stored entries that match a glob pattern."""
        names = (path.name for path in self.path.glob(pattern + self.suffix))
        return sorted(name.removesuffix(self.suffix) for name in names if not name.startswith("."))

    def read_entry[T](self, key: str, read_file: Callable[[Path], T]) -> T | None:
        """Read an entry, or return None if it is absent or damaged.

        Args:
            key: The key of the entry.
            read_file: Reads the entry's path, and raises `WorkbenchError` if it is damaged.
        """
        path = self.get_path(key)
        if not path.exists():
            return None
        try:
            return read_file(path)
        except WorkbenchError:
            return None

    def write_entry(self, key: str) -> AbstractContextManager[Path]:
        """Return a context that yields a temporary path, which then replaces the entry."""
        return write_atomically(self.get_path(key), replace_directory=not self.suffix)

    def acquire_lock(
        self, key: str | None = None, *, blocking: bool = True
    ) -> AbstractContextManager[object]:
        """Acquire an inter-process lock, and return the context that releases it.

        Args:
            key: The entry to lock. None selects the directory's lock, which is independent of
                those of the entries.
            blocking: Whether to wait for another process that holds the lock.

        Raises:
            filelock.Timeout: If the lock is held and `blocking` is False.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        lock_name = ".lock" if key is None else f".{key}{self.suffix}.lock"
        return FileLock(self.path / lock_name).acquire(blocking=blocking)

    def evict_entries(self, max_bytes: int, current_key: str) -> None:
        """Mark an entry as used, and delete the least recently used ones until the rest fit.

        Only entries whose key is a fingerprint are deleted, so a user's files are safe. The
        temporary files of killed processes are deleted too, so every writer and the caller must
        hold the directory's lock.

        Args:
            max_bytes: The limit on the total size of the entries.
            current_key: An existing entry, which is kept even if it exceeds the limit.
        """
        current_path = self.get_path(current_key)
        current_path.touch()
        keys = filter(FINGERPRINT_PATTERN.fullmatch, self.list_keys())
        candidates = [self.get_path(key) for key in keys if key != current_key]
        temporary_paths = [
            path for path in self.path.iterdir() if TEMPORARY_NAME_PATTERN.match(path.name)
        ]
        for path in temporary_paths:
            _delete_path(path)
        total_bytes = _measure_size(current_path)
        for path in sorted(candidates, key=lambda path: -path.stat().st_mtime):
            total_bytes += _measure_size(path)
            if total_bytes > max_bytes:
                _delete_path(path)


def _measure_size(path: Path) -> int:
    files = path.iterdir() if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files)


def _delete_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def compute_checksum(key: str, entry: CacheEntry) -> int:
    """Return the CRC-32 of the key and of each array's name, dtype, shape and bytes."""
    checksum = zlib.crc32(key.encode())
    for name, array in sorted(entry.items()):
        checksum = zlib.crc32(f"{name} {array.dtype.str} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return checksum


class ArrayCache:
    """Per-image arrays that are computed once and stored in checksummed HDF5 shards.

    A shard is written atomically and keeps its set of keys, so any number of processes may share
    the directory, and a killed process loses only its current shard. Processes that request the
    same entries divide the work by locking each shard. Every read verifies the entry's checksum.

    Args:
        kind: The name of the cache's subdirectory, also shown in messages.
        *settings: Every value, other than the key, that affects an entry.

    Attributes:
        directory: The directory of the shards, which is named by the fingerprint of `settings`.
    """

    def __init__(self, kind: str, *settings: object) -> None:
        self.kind = kind
        self.directory = get_cache_root() / kind / compute_fingerprint(FORMAT_VERSION, *settings)
        self._shards = CacheDirectory(self.directory, ".h5")
        self._shard_names: dict[str, str] = {}  # by the key of an entry
        self._reported_shards: set[str] = set()
        self._reset_process_state()

    def __getstate__(self) -> dict[str, object]:
        """Pickle the index, without the open files and the entries in memory."""
        return vars(self) | {"_open_shard": None, "_memory": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._reset_process_state()

    def _reset_process_state(self) -> None:
        # Files are never modified in place, and HDF5's own locks fail on some clusters.
        self._open_shard = lru_cache(MAX_OPEN_SHARDS)(
            lambda name: h5py.File(self._shards.get_path(name), "r", locking=False)
        )
        self._memory: dict[str, CacheEntry] = {}
        self._memory_bytes = 0

    def store_missing_entries(
        self,
        keys: Sequence[str],
        compute: ComputeEntries,
        estimate_bytes: Callable[[list[int]], int] | None = None,
    ) -> None:
        """Store an entry for every key that has none.

        Args:
            keys: The requested keys, which may repeat.
            compute: Yields the entries for a list of indices into `keys`.
            estimate_bytes: Returns the total array size of the entries for such a list.

        Raises:
            WorkbenchError: If the estimate exceeds the free disk space. Nothing is computed then.
        """
        if all(key in self._shard_names for key in keys):
            return
        unreadable_shards = self._scan_directory()
        indices = {key: index for index, key in enumerate(keys)}
        missing_indices = [index for key, index in indices.items() if key not in self._shard_names]
        if not missing_indices:
            return
        shards = self._plan_shards(list(indices))
        local_count = math.ceil(len(missing_indices) / distributed.get_world_size())
        with (
            self._annotate_errors(unreadable_shards),
            create_progress_bar(None, f"Caching {self.kind}", total=local_count) as progress_bar,
        ):
            if estimate_bytes:
                self._check_disk_space(len(missing_indices), estimate_bytes(missing_indices))

            def generate_entries(shard: list[str]) -> Iterator[tuple[str, CacheEntry]]:
                entries = compute([indices[key] for key in shard])
                for key, entry in zip(shard, entries, strict=True):
                    yield key, entry
                    progress_bar.update()

            # Unlocked shards first, then the others, in case their process was killed.
            locked_shards = []
            for shard in shards:
                if not self._store_shard(shard, generate_entries(shard), blocking=False):
                    locked_shards.append(shard)
            for shard in locked_shards:
                self._store_shard(shard, generate_entries(shard), blocking=True)
        for name in unreadable_shards:
            with suppress(OSError), self._shards.acquire_lock(name):
                if not self._index_shard(name):
                    self._shards.get_path(name).unlink()

    def read_entries(self, keys: Sequence[str], compute: ComputeEntries) -> list[CacheEntry]:
        """Return the entry of each key.

        A damaged entry is computed again and replaced in its shard. An entry whose key was never
        passed to `store_missing_entries` is computed and not stored.

        Args:
            keys: The requested keys.
            compute: Yields the entries for a list of indices into `keys`.

        Raises:
            WorkbenchError: If a damaged entry cannot be computed. The message names its shard.
        """
        entries = {key: entry for key in keys if (entry := self.get_entry(key)) is not None}
        missing = {key: index for index, key in enumerate(keys) if key not in entries}
        if missing:
            damaged_shards = sorted(
                {self._shard_names[key] for key in missing if key in self._shard_names}
            )
            with self._annotate_errors(damaged_shards):
                entries.update(zip(missing, compute(list(missing.values())), strict=True))
            for name in damaged_shards:
                with suppress(OSError):  # a read-only cache still gives correct results
                    self._repair_shard(name, entries)
        return [entries[key] for key in keys]

    def get_entry(self, key: str) -> CacheEntry | None:
        """Return the stored entry, or None if it is absent or damaged."""
        if key in self._memory or key not in self._shard_names:
            return self._memory.get(key)
        entry = self._read_entry(key)
        if entry is not None and self._memory_bytes < MEMORY_BUDGET_BYTES:
            self._memory_bytes += sum(array.nbytes for array in entry.values())
            self._memory[key] = entry
        return entry

    def _read_entry(self, key: str) -> CacheEntry | None:
        with suppress(*READ_ERRORS):
            group = self._open_shard(self._shard_names[key])[key]
            entry = {name: group[name][()] for name in group}
            if group.attrs["checksum"] == compute_checksum(key, entry):
                return entry
        return None

    def _plan_shards(self, distinct_keys: list[str]) -> list[list[str]]:
        """Return the keys of each shard that remains to be written."""
        shard_size = min(SHARD_SIZE, math.ceil(len(distinct_keys) / distributed.get_world_size()))
        shards = []
        # Partitioned before stored keys are removed, so that a later process plans the same shards.
        for start in range(0, len(distinct_keys), shard_size):
            partition = distinct_keys[start : start + shard_size]
            if missing_keys := [key for key in partition if key not in self._shard_names]:
                shards.append(missing_keys)
        return shards

    @contextmanager
    def _annotate_errors(self, damaged_shards: list[str]) -> Iterator[None]:
        """Log each damaged shard once, and name the shards in any error from the block."""
        for name in sorted(set(damaged_shards) - self._reported_shards):
            path = self._shards.get_path(name)
            logger.warning("Recomputing entries of the damaged shard %s.", path)
        self._reported_shards.update(damaged_shards)
        try:
            yield
        except WorkbenchError as error:
            if not damaged_shards:
                raise
            paths = format_list(map(self._shards.get_path, damaged_shards))
            raise WorkbenchError(f"Cannot recompute the damaged shard {paths}: {error}") from None

    def _check_disk_space(self, entry_count: int, array_bytes: int) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        required_bytes = array_bytes + entry_count * ENTRY_OVERHEAD_BYTES
        free_bytes = shutil.disk_usage(self.directory).free
        if required_bytes > free_bytes:
            raise WorkbenchError(
                f"Caching the {self.kind} of {entry_count:,} images requires about "
                f"{required_bytes / 1e6:,.1f} MB of disk space, and {self.directory} has "
                f"{free_bytes / 1e6:,.1f} MB free. Free some space, or set WORKBENCH_CACHE to a "
                "directory on a larger disk."
            )

    def _scan_directory(self) -> list[str]:
        """Index all new shards, and return the names of those that cannot be opened."""
        new_names = set(self._shards.list_keys()) - set(self._shard_names.values())
        return [name for name in sorted(new_names) if not self._index_shard(name)]

    def _index_shard(self, name: str) -> bool:
        """Record the keys of a shard. Return False if it cannot be opened."""
        try:
            self._shard_names |= dict.fromkeys(self._open_shard(name), name)
        except READ_ERRORS:
            self._open_shard.cache_clear()  # the file is about to be replaced
            return False
        return True

    def _store_shard(
        self, keys: list[str], entries: Iterable[tuple[str, CacheEntry]], blocking: bool
    ) -> bool:
        """Write a shard unless it exists. Return False if it is locked and `blocking` is False."""
        name = compute_fingerprint(keys)
        try:
            lock = self._shards.acquire_lock(name, blocking=blocking)
        except Timeout:
            return False
        with lock:
            if not (self._shards.get_path(name).exists() and self._index_shard(name)):
                self._write_shard(name, entries)
                self._shard_names |= dict.fromkeys(keys, name)
        return True

    def _repair_shard(self, name: str, entries: dict[str, CacheEntry]) -> None:
        with self._shards.acquire_lock(name):
            self._open_shard.cache_clear()  # another process may have repaired other entries
            self._index_shard(name)
            keys = [key for key, shard_name in self._shard_names.items() if shard_name == name]
            repaired = ((key, entries.get(key) or self._read_entry(key)) for key in keys)
            self._write_shard(name, repaired)
            self._open_shard.cache_clear()

    def _write_shard(self, name: str, entries: Iterable[tuple[str, CacheEntry | None]]) -> None:
        """Write a shard. A key whose entry is None is stored without a checksum, as damaged."""
        # Built in memory, because HDF5 does not recover from a full disk. From file format 1.10,
        # HDF5 verifies checksums of its own metadata.
        content = io.BytesIO()
        with h5py.File(content, "w", libver=("v110", "v110")) as shard:
            for key, entry in entries:
                group = shard.create_group(key)
                if entry is not None:
                    group.update(entry)
                    group.attrs["checksum"] = compute_checksum(key, entry)
        with self._shards.write_entry(name) as temporary_path:
            temporary_path.write_bytes(content.getbuffer())
