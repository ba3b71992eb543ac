"""No data is lost on a full disk, on an interruption, or when two jobs share a cache."""

import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch

import workbench as wb
from tests.support.runs import assert_same_weights, interrupt_at_step, read_run_metadata
from tests.support.settings import TINY_SETTINGS
from workbench.common import cache
from workbench.common.weights import read_tensors, write_state, write_weights
from workbench.engine import callbacks


@contextmanager
def limit_file_size(size):
    """Limit every file to `size` bytes. Python ignores SIGXFSZ, so a larger write fails."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def expect_disk_full(path=""):
    return pytest.raises(wb.WorkbenchError, match=rf"Not enough disk space to write \S*{path} ")


@pytest.mark.parametrize(
    ("write", "name"), [(write_weights, "a.safetensors"), (write_state, "a.pt")]
)
@pytest.mark.parametrize("size", [10, 100_000])
def test_failed_tensor_write_keeps_the_old_file(tmp_path, write, name, size):
    write(tmp_path / name, {"x": torch.ones(2)})
    with expect_disk_full(name), limit_file_size(size):
        write(tmp_path / name, {"x": torch.zeros(100_000)})
    assert read_tensors(tmp_path / name)["x"].tolist() == [1, 1]
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_run_reports_a_full_disk_and_resumes(tmp_path, small_demo, tiny_run):
    reference_run = tiny_run()
    weights_size = (reference_run.path / "weights.safetensors").stat().st_size
    with expect_disk_full("checkpoint.pt"), limit_file_size(2 * weights_size):
        wb.train(small_demo, tmp_path, **TINY_SETTINGS)
    assert "Not enough disk space" in read_run_metadata(tmp_path)["reason"]
    run = wb.train(small_demo, tmp_path, resume=True)
    assert_same_weights(tmp_path, reference_run.path)

    run.evaluate()  # which caches the features
    with expect_disk_full(r"evidence/\w+"), limit_file_size(20_000):
        run.evidence()
    assert [path.name for path in (tmp_path / "evidence").iterdir() if path.is_dir()] == []
    assert len(run.evidence().targets) == len(run.split())


def test_a_checkpoint_between_validations_resumes_exactly(
    tmp_path, small_demo, tiny_run, monkeypatch
):
    reference_run = tiny_run()
    for step in 3, 10:  # before the first validation, and after it
        monkeypatch.setattr(callbacks, "CHECKPOINT_INTERVAL", 0)
        interrupt_at_step(monkeypatch, step)
        with pytest.raises(KeyboardInterrupt):
            wb.train(small_demo, tmp_path, resume=True, **TINY_SETTINGS)
        assert read_tensors(tmp_path / "checkpoint.pt")["step"] == step
    assert wb.train(small_demo, tmp_path, resume=True).history == reference_run.history
    assert_same_weights(tmp_path, reference_run.path)


def test_failed_shard_write_keeps_the_other_shards(monkeypatch):
    monkeypatch.setattr(cache, "SHARD_SIZE", 2)
    computed_indices = []

    def compute_entry(index):
        computed_indices.append(index)
        return {"value": np.full(100_000 if index == 2 else 1, index)}

    with expect_disk_full(".h5"), limit_file_size(100_000):
        cache.ArrayCache("full").store_missing_entries("abcd", partial(map, compute_entry))
    array_cache = cache.ArrayCache("full")
    array_cache.store_missing_entries("abcd", partial(map, compute_entry))
    assert computed_indices == [0, 1, 2, 3, 2, 3]
    assert [array_cache.get_entry(key)["value"][0] for key in "abcd"] == [0, 1, 2, 3]


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_two_jobs_share_cache_shards_and_recover_from_an_interruption(monkeypatch, is_interrupted):
    monkeypatch.setattr(cache, "SHARD_SIZE", 2)
    first_started = threading.Event()
    second_finished = threading.Event()
    computed_indices = []

    def compute_after_waiting(index):
        first_started.set()
        assert second_finished.wait(60)
        if is_interrupted:
            raise KeyboardInterrupt
        return compute_entry(index)

    def compute_entry(index):
        computed_indices.append(index)
        if index == 5:
            second_finished.set()
        return {"value": np.array([index])}

    first, second = (cache.ArrayCache("shared", is_interrupted) for _ in range(2))
    with ThreadPoolExecutor(1) as pool:
        first_job = pool.submit(
            first.store_missing_entries, "abcdef", partial(map, compute_after_waiting)
        )
        assert first_started.wait(60)
        second.store_missing_entries("abcdef", partial(map, compute_entry))
    assert bool(first_job.exception()) == is_interrupted
    assert computed_indices == [2, 3, 4, 5, 0, 1]
    for array_cache in [second] if is_interrupted else [first, second]:
        assert [array_cache.get_entry(key)["value"].item() for key in "abcdef"] == [*range(6)]


def test_corrupt_shard_is_recomputed(caplog):
    def compute_entries(indices):
        return [{"value": np.array([index])} for index in indices]

    array_cache = cache.ArrayCache("damaged")
    array_cache.store_missing_entries("ab", compute_entries)
    [shard] = array_cache.directory.glob("[!.]*.h5")
    shard.write_bytes(shard.read_bytes()[:100])
    array_cache = cache.ArrayCache("damaged")
    array_cache.store_missing_entries("ab", compute_entries)
    assert array_cache.get_entry("b")["value"].item() == 1
    assert "damaged shard" in caplog.text
