"""The data loader and its worker processes."""

import pickle
from dataclasses import replace

import pytest
import torch

import workbench as wb
from workbench.batching.batch import TENSOR_FIELDS
from workbench.batching.loader import (
    BatchDataset,
    TrainingBatches,
    load_windows,
    select_worker_count,
)
from workbench.common.devices import CPU
from workbench.data.images.files import READ_ERROR_PREFIX
from workbench.data.transforms import LabelFlip
from workbench.detection.config import DetectorShape
from workbench.detection.preprocessing import ResizePreprocessor
from workbench.features.frozen import CachedFeaturePreprocessor
from workbench.features.layout import preprocess_layout
from workbench.features.letterbox import LetterboxPreprocessor
from workbench.features.pooling import FeatureCache

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
RESIZE = ResizePreprocessor(DetectorShape(short_side=32))
WINDOWS = [slice(0, 1), slice(1, 2)]


def assert_batches_equal(actual, expected):
    for left, right in zip(actual, expected, strict=True):
        assert (left.ids, left.seed) == (right.ids, right.seed)
        for name in *TENSOR_FIELDS, "images", "cached_features":
            torch.testing.assert_close(getattr(left, name), getattr(right, name), atol=0, rtol=0)


@pytest.mark.parametrize("features", ["layout", "frozen", "paper", "hourglass"])
def test_a_step_depends_on_neither_workers_nor_resumption_nor_pickling(small_demo, features):
    graphs, cache = small_demo.split("train")[:6], FeatureCache("pixels")
    cache.fill_entries(graphs)
    preprocessor = {
        "layout": preprocess_layout,
        "frozen": CachedFeaturePreprocessor(cache),
        "paper": RESIZE,
        "hourglass": LetterboxPreprocessor(32),
    }[features]
    arguments = graphs, LabelFlip(small_demo.vocabulary), wb.Settings.create(batch_size=4, epochs=2)
    random_state = torch.get_rng_state()
    expected = [*TrainingBatches(*arguments, preprocessor, CPU)(0)]
    assert sorted(expected[0].ids + expected[1].ids) == sorted(graphs.ids)
    restored = pickle.loads(pickle.dumps(preprocessor))
    actual = TrainingBatches(*arguments, restored, CPU, loader_workers=1)(1)
    assert_batches_equal(actual, expected[1:])
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_worker_error_keeps_its_message(tmp_path):
    path = tmp_path / "missing.png"
    graphs = wb.SceneGraphs.single("a", photo=wb.PhotoFile(str(path)))[[0, 0]]
    with pytest.raises(wb.WorkbenchError) as error:
        [*load_windows(BatchDataset(graphs, RESIZE, "sgdet"), WINDOWS, CPU, loader_workers=1)]
    assert str(error.value) == f"{READ_ERROR_PREFIX}{path}: No such file or directory."


def test_the_main_process_computes_features_that_a_worker_does_not_find(small_demo):
    graphs = small_demo.split("test")[:2]
    graphs = replace(graphs, boxes=graphs.boxes / 3)  # no other test caches these
    dataset = BatchDataset(graphs, CachedFeaturePreprocessor(FeatureCache("pixels")), "predcls")
    actual = [*load_windows(dataset, WINDOWS, CPU, loader_workers=1)]
    assert_batches_equal(actual, load_windows(dataset, WINDOWS, CPU))


def test_workers_start_only_for_long_cuda_jobs_that_read_files(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr("sys.platform", "linux")
    cuda = torch.device("cuda")
    assert select_worker_count(RESIZE, cuda, 1000, None) == 4
    assert select_worker_count(RESIZE, cuda, 1, None) == 0
    assert select_worker_count(RESIZE, CPU, 1000, None) == 0
    assert select_worker_count(preprocess_layout, cuda, 1000, None) == 0
    assert select_worker_count(RESIZE, CPU, 1000, 2) == 2
