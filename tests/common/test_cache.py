"""`CacheDirectory`: lookup, atomic writes, locking and eviction."""

import os
from functools import partial

import pytest
from filelock import Timeout

from workbench.common.cache import CacheDirectory
from workbench.common.files import read_json

read_integers = partial(read_json, schema=list[int])


def write_text_entry(cache, key, text):
    with cache.write_entry(key) as temporary_path:
        temporary_path.write_text(text)


def test_an_absent_or_damaged_entry_reads_as_none(tmp_path):
    cache = CacheDirectory(tmp_path / "cache", ".json")
    assert cache.list_keys() == []
    assert cache.read_entry("a", read_integers) is None
    write_text_entry(cache, "a", "[1, 2]")
    write_text_entry(cache, "b", "[1, ")
    assert cache.read_entry("a", read_integers) == [1, 2]
    assert cache.read_entry("b", read_integers) is None


def test_an_unfinished_write_is_invisible_and_keeps_the_entry(tmp_path):
    cache = CacheDirectory(tmp_path, ".json")
    write_text_entry(cache, "a", "[1]")

    def write_and_interrupt():
        with cache.acquire_lock("a"), cache.write_entry("a") as temporary_path:
            temporary_path.write_text("[2]")
            assert cache.list_keys() == ["a"]
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert cache.read_entry("a", read_integers) == [1]


def test_each_entry_has_a_separate_lock(tmp_path):
    cache = CacheDirectory(tmp_path)
    with cache.acquire_lock("a"), cache.acquire_lock("b", blocking=False), pytest.raises(Timeout):
        cache.acquire_lock("a", blocking=False)


def test_eviction_deletes_the_oldest_entries_and_temporary_paths_only(tmp_path):
    cache = CacheDirectory(tmp_path)
    keys = [digit * 20 for digit in "012"]
    for modification_time, key in enumerate([*keys, "notes"]):
        with cache.write_entry(key) as temporary_path:
            temporary_path.mkdir()
            (temporary_path / "data").write_bytes(bytes(100))
        os.utime(cache.get_path(key), (modification_time, modification_time))
    (tmp_path / f".partial-{'0' * 32}").mkdir()

    cache.evict_entries(250, current_key=keys[0])
    assert sorted(os.listdir(tmp_path)) == [keys[0], keys[2], "notes"]
    cache.evict_entries(0, current_key=keys[0])
    assert cache.list_keys() == [keys[0], "notes"]
