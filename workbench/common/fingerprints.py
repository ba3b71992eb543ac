"""Fingerprints of values, and digests of files."""

import hashlib
import json
import os
import stat
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from workbench.common.files import PathLike, get_cache_root

TIMESTAMP_RESOLUTION_NS = 2 * 10**9  # the coarsest among common file systems

_file_digests: dict[str, str] = {}  # by inode, size, mtime and ctime
_digest_logs: dict[str, Path] = {}  # by directory, once loaded into `_file_digests`


def compute_fingerprint(*parts: Any) -> str:
    """Return 20 hexadecimal digits that identify the arguments, equal in every process.

    An array is hashed by its bytes, without its shape and dtype, and any other value by its `repr`.
    Stored runs depend on the result, so neither this function nor a caller's arguments may change.
    """
    digest = hashlib.sha256()
    for part in parts:
        data = part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode()
        digest.update(len(data).to_bytes(8) + data)
    return digest.hexdigest()[:20]


def compute_file_digest(path: PathLike) -> str:
    """Hash the content of a file or directory, independent of its location and timestamps.

    Digests are memoized in the cache directory. A file is read again only if its inode, size, mtime
    or ctime has changed; unlike the mtime, the ctime cannot be restored after an edit.

    Args:
        path: A file; a directory, which is hashed by the names and contents of the non-hidden files
            directly in it; or a name that is not on disk, such as a hub model's.

    Returns:
        A hexadecimal SHA-256 digest, or `path` itself as a string if it does not exist.

    Raises:
        OSError: The file exists and cannot be read.
    """
    try:
        status = os.stat(path)  # a memoized file costs only this system call
    except (OSError, ValueError):
        return str(path)
    if stat.S_ISDIR(status.st_mode):
        files = [file for file in sorted(Path(path).glob("[!.]*")) if file.is_file()]
        entries = [(file.name, compute_file_digest(file)) for file in files]
        return hashlib.sha256(json.dumps(entries).encode()).hexdigest()
    key = f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
    log_path = _load_digest_log(os.path.dirname(os.path.abspath(path)))
    if key in _file_digests:
        return _file_digests[key]
    # A second write within one tick of the file system's clock would leave `key` unchanged.
    is_safe_to_memoize = time.time_ns() - status.st_ctime_ns > TIMESTAMP_RESOLUTION_NS
    with open(path, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if is_safe_to_memoize:
        _file_digests[key] = digest
        entry = f"{key} {digest}".encode()
        with suppress(OSError):  # a read-only or full cache directory only costs time
            log_path.parent.mkdir(parents=True, exist_ok=True)
            with log_path.open("ab") as log:
                log.write(b"\n%s %08x" % (entry, zlib.crc32(entry)))
    return digest


def _load_digest_log(directory: str) -> Path:
    """Load the digests that earlier processes computed in `directory`, and return their file."""
    if directory not in _digest_logs:
        path = get_cache_root() / "digests" / f"{compute_fingerprint(directory)}.txt"
        lines = path.read_bytes().splitlines() if os.access(path, os.R_OK) else []
        for line in lines:
            entry, _, checksum = line.rpartition(b" ")
            if checksum == b"%08x" % zlib.crc32(entry):
                key, _, digest = entry.decode().partition(" ")
                _file_digests[key] = digest
        _digest_logs[directory] = path
    return _digest_logs[directory]


def compute_legacy_file_signature(name: PathLike) -> str:
    """Return the signature of version 0.2.0, from size and mtime, to find what it stored."""
    try:
        status = os.stat(name)
    except (OSError, ValueError):
        return str(name)
    files = [(os.path.basename(name), status)]
    if stat.S_ISDIR(status.st_mode):
        files = [(path.name, path.stat()) for path in sorted(Path(name).glob("[!.]*.*"))]
    return compute_fingerprint([(file, info.st_size, info.st_mtime_ns) for file, info in files])
