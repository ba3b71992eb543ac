"""The feature cache: checksums, entry sizes, disk space and batching."""

import shutil
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch

import workbench as wb
from tests.support.builders import extract_objects
from workbench.common import ragged
from workbench.common.cache import ArrayCache
from workbench.features import pooling
from workbench.features.frozen import FrozenBackboneExtractor
from workbench.features.pooling import FeatureCache


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def create_entry(index):
    return {"value": np.full(50, index + 1, np.int32), "empty": np.zeros((0, 2), np.float16)}


def open_cache(keys="abc"):
    cache = ArrayCache("test")
    cache.store_missing_entries(keys, partial(map, create_entry))
    return cache


def read_values(cache, keys="abc"):
    """Return each entry's value, and the indices that had to be computed."""
    computed = []
    entries = cache.read_entries(keys, lambda x: computed.extend(x) or map(create_entry, x))
    return [np.unique(entry["value"]).item() for entry in entries], computed


def zero_arrays(shard_path, name):
    content = bytearray(shard_path.read_bytes())
    with h5py.File(shard_path, locking=False) as shard:
        for group in shard.values():
            offset, size = group[name].id.get_offset(), group[name].nbytes
            content[offset : offset + size] = bytes(size)
    shard_path.write_bytes(content)


def replace_with_random_boxes(images, box_counts):
    rng, count = np.random.default_rng(0), sum(box_counts)
    sizes = np.repeat([image.open().size for image in images.images], box_counts, 0)
    boxes = np.sort(rng.uniform(size=(count, 2, 2)) * (sizes[:, None] - 1), 1).reshape(-1, 4)
    return images.replace_boxes(box_counts, boxes, np.ones(count), np.ones(count))


def measure_size(directory):
    return sum(path.stat().st_size for path in directory.rglob("*.h5"))


def fail_to_compute(indices):
    raise wb.WorkbenchError("The backbone is unavailable.")


def test_zeroed_features_do_not_change_the_scores(tiny_run, cache_directory, caplog):
    run = tiny_run(task="sgcls")
    expected = run.evaluate().metrics
    for shard_path in cache_directory.glob("features/*/*.h5"):
        zero_arrays(shard_path, "objects")
    assert wb.Run(run.path, run.dataset).evaluate().metrics == expected
    assert "damaged shard" in caplog.text
    caplog.clear()
    assert wb.Run(run.path, run.dataset).evaluate().metrics == expected
    assert "damaged shard" not in caplog.text


def test_a_shard_is_repaired_as_its_entries_are_read():
    [shard_path] = open_cache().directory.glob("*.h5")
    zero_arrays(shard_path, "value")
    assert read_values(open_cache(), "ab") == ([1, 2], [0, 1])
    assert read_values(open_cache()) == ([1, 2, 3], [2])
    assert read_values(open_cache()) == ([1, 2, 3], [])


def test_no_corrupt_byte_gives_a_wrong_entry():
    [shard_path] = open_cache().directory.glob("*.h5")
    content = shard_path.read_bytes()
    for offset in range(0, len(content), 29):
        for path in shard_path.parent.glob("*.h5"):
            path.unlink()
        shard_path.write_bytes(
            content[:offset] + bytes([content[offset] ^ 4]) + content[offset + 1 :]
        )
        assert read_values(open_cache())[0] == [1, 2, 3]


def test_a_shard_that_is_deleted_while_in_use_is_written_again():
    shutil.rmtree((cache := open_cache()).directory)
    assert read_values(cache) == ([1, 2, 3], [0, 1, 2])
    assert read_values(open_cache()) == ([1, 2, 3], [])


def test_an_error_names_the_damaged_entry_that_cannot_be_computed():
    [shard_path] = open_cache().directory.glob("*.h5")
    zero_arrays(shard_path, "value")
    with pytest.raises(wb.WorkbenchError, match=f"{shard_path.name}: The backbone is unavailable"):
        open_cache().read_entries("abc", fail_to_compute)


def test_a_truncated_shard_is_named_in_errors_and_removed_once_recomputed():
    [shard_path] = open_cache().directory.glob("*.h5")
    shard_path.write_bytes(shard_path.read_bytes()[:100])
    with pytest.raises(wb.WorkbenchError, match=f"{shard_path.name}: The backbone is unavailable"):
        ArrayCache("test").store_missing_entries("ab", fail_to_compute)
    assert read_values(open_cache("ab"), "ab") == ([1, 2], [])
    assert not shard_path.exists()


def test_an_entry_grows_at_most_linearly_with_the_box_count(small_demo, cache_directory):
    sizes = []
    for box_count in 100, 200, 400:
        FeatureCache("pixels").fill_entries(
            replace_with_random_boxes(small_demo.split("test")[0], [box_count])
        )
        sizes.append(measure_size(cache_directory) - sum(sizes))
    assert sizes[2] - sizes[1] < 2.1 * (sizes[1] - sizes[0])
    assert sizes[2] < 1e6


@pytest.mark.parametrize("box_counts", [[3, 80, 0, 5, 75], [80], [80, 1]])
def test_pairs_pooled_from_a_feature_map_equal_stored_pairs(small_demo, monkeypatch, box_counts):
    images = replace_with_random_boxes(small_demo.split("test")[: len(box_counts)], box_counts)
    pairs = torch.tensor(ragged.enumerate_ordered_pairs(images.box_counts))

    def gather_features():
        extractor = FrozenBackboneExtractor(8, FeatureCache("pixels"), 67, 4, 0).eval()
        objects = extract_objects(extractor, images, "predcls")
        regions = objects.extractor_state.regions
        return regions.integral_images is not None, regions.gather_features(objects.grid, pairs)

    has_maps, actual = gather_features()
    assert has_maps
    monkeypatch.setattr(pooling, "count_pair_regions", lambda _: 0)
    has_maps, expected = gather_features()
    assert not has_maps
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_job_that_exceeds_free_disk_space_is_rejected(small_demo, cache_directory, monkeypatch):
    images = replace_with_random_boxes(small_demo.split("test")[:3], [30, 150, 60])
    FeatureCache("pixels").fill_entries(images)
    required_bytes = measure_size(cache_directory)
    shutil.rmtree(cache_directory)
    usage = SimpleNamespace(free=0.95 * required_bytes)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(wb.WorkbenchError, match=r"3 images requires about .* WORKBENCH_CACHE"):
        FeatureCache("pixels").fill_entries(images)
    assert measure_size(cache_directory) == 0
    usage.free = 1.05 * required_bytes
    FeatureCache("pixels").fill_entries(images)
    assert measure_size(cache_directory) == required_bytes


def test_batches_of_equal_sized_images_give_the_same_features(small_demo, tmp_path):
    images, image_files = small_demo.split("test")[:7], []
    for index, image in enumerate(images.images):
        size = (60, 90) if index % 3 == 0 else (90, 60)
        image.open().resize(size).save(tmp_path / f"{index}.png")
        image_files.append(wb.PhotoFile(str(tmp_path / f"{index}.png")))
    images = replace(images, images=np.array(image_files, object))
    batched, batch_sizes = FeatureCache("pixels", batch_size=3), []
    backbone = batched._backbone
    batched._backbone = backbone._replace(
        compute_maps=lambda pixels: batch_sizes.append(len(pixels)) or backbone.compute_maps(pixels)
    )
    actual, expected = (
        batched.read_features(images),
        FeatureCache("pixels", batch_size=1).read_features(images),
    )
    assert batch_sizes == [3, 3, 1]
    np.testing.assert_array_equal(actual.objects, expected.objects)
    np.testing.assert_array_equal(actual.pairs, expected.pairs)
