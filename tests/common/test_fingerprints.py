"""File digests follow content, not location or timestamps."""

import hashlib
import os
import shutil
from unittest.mock import Mock

import pytest

from workbench.common import fingerprints
from workbench.common.fingerprints import compute_file_digest


@pytest.fixture
def weights_path(tmp_path):
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "weights.bin"
    path.write_bytes(b"original")
    return path


def test_a_copy_has_the_same_digest(weights_path, tmp_path):
    copy = shutil.copytree(weights_path.parent, tmp_path / "copy", copy_function=shutil.copyfile)
    (copy / ".lock").touch()
    assert compute_file_digest(copy) == compute_file_digest(weights_path.parent)
    assert compute_file_digest(copy / "weights.bin") == hashlib.sha256(b"original").hexdigest()


@pytest.mark.parametrize("is_memoized", [False, True])
def test_an_edit_with_equal_size_and_mtime_changes_the_digest(
    weights_path, monkeypatch, is_memoized
):
    if is_memoized:
        monkeypatch.setattr(fingerprints, "TIMESTAMP_RESOLUTION_NS", -(10**9))
    paths, status = (weights_path, weights_path.parent), weights_path.stat()
    original_digests = {*map(compute_file_digest, paths)}
    weights_path.write_bytes(b"modified")
    os.utime(weights_path, ns=(status.st_atime_ns, status.st_mtime_ns))
    while is_memoized and weights_path.stat().st_ctime_ns == status.st_ctime_ns:
        os.utime(weights_path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert original_digests.isdisjoint(map(compute_file_digest, paths))


def test_an_unchanged_file_is_read_once(weights_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "TIMESTAMP_RESOLUTION_NS", -(10**9))
    monkeypatch.setattr(hashlib, "file_digest", file_digest := Mock(wraps=hashlib.file_digest))
    assert compute_file_digest(weights_path) == compute_file_digest(weights_path)
    assert file_digest.call_count == 1


def test_a_hub_name_is_its_own_digest():
    assert compute_file_digest("facebook/dinov2-small") == "facebook/dinov2-small"


def test_a_later_process_reads_the_memo_unless_it_is_damaged(weights_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "TIMESTAMP_RESOLUTION_NS", -(10**9))
    monkeypatch.setattr(hashlib, "file_digest", file_digest := Mock(wraps=hashlib.file_digest))
    expected = compute_file_digest(weights_path)
    log_path = fingerprints._digest_logs[str(weights_path.parent)]
    for read_count in 1, 2:
        monkeypatch.setattr(fingerprints, "_file_digests", {})
        monkeypatch.setattr(fingerprints, "_digest_logs", {})
        assert compute_file_digest(weights_path) == expected
        assert file_digest.call_count == read_count
        log_path.write_text(log_path.read_text().replace(expected, "0" * 64))
