"""Benchmark cases of Visual Genome's size, on generated data."""

import subprocess
import sys
from functools import partial

import numpy as np

import workbench as wb
from workbench.app.benchmark import synthetic
from workbench.app.benchmark.workloads import BenchmarkPaths, Workloads
from workbench.data.dataset import SPLITS, Dataset
from workbench.data.readers.vg150 import load_standard_vocabulary
from workbench.decision.formats.json_format import write_predictions

TEST_IMAGE_COUNT = 26_446


def prepare_visual_genome(paths: BenchmarkPaths) -> None:
    """Write a dataset of VG150's size and layout."""
    if not (paths.temporary_directory / "genome").exists():
        synthetic.save_visual_genome(paths.temporary_directory / "genome")


def open_visual_genome(paths: BenchmarkPaths) -> Workloads:
    """Load every split of that dataset through the API, and run `workbench stats` on it."""
    directory = paths.temporary_directory / "genome"
    arguments = [sys.executable, "-m", "workbench", "stats", "--no-check-photos", str(directory)]
    return [
        lambda: list(map(wb.load_dataset(directory).split, SPLITS)),
        partial(subprocess.run, arguments, check=True, stdout=subprocess.DEVNULL),
    ]


def count_prior(paths: BenchmarkPaths) -> Workloads:
    """Count the frequency prior over 108,073 images, which is more than any training split has."""
    from workbench.models.frequency_prior import FrequencyPrior

    prior = FrequencyPrior(synthetic.CLASS_COUNT + 1, synthetic.PREDICATE_COUNT + 1)
    graphs = wb.SceneGraphs.concat(list(synthetic.generate_visual_genome().values()))
    return [partial(prior.initialize_from_counts, graphs)]


def score_predcls(paths: BenchmarkPaths) -> Workloads:
    """Compute every PredCls metric on predictions that are in memory."""
    rng = np.random.default_rng(0)
    batches = [
        synthetic.generate_predictions(synthetic.generate_graphs(rng, len(indices)), rng)
        for indices in np.array_split(range(TEST_IMAGE_COUNT), 200)
    ]
    zero_shot = wb.ZeroShot(batches[0][0].triplets)

    def compute_metrics() -> object:
        evaluator = wb.Evaluator(load_standard_vocabulary(), "predcls", zero_shot)
        for targets, predictions in batches:
            uncached_copy = wb.Predictions.concat([predictions])
            evaluator.update(targets, uncached_copy)
        return evaluator.compute().metrics

    return [compute_metrics]


def score_stream(paths: BenchmarkPaths) -> Workloads:
    """Compute every SGDet metric on batches that are generated on demand."""
    targets = _generate_test_dataset().split("test")

    def compute_metrics() -> object:
        zero_shot = wb.ZeroShot(targets[:100].triplets)
        evaluator = wb.Evaluator(load_standard_vocabulary(), "sgdet", zero_shot)
        for batch in synthetic.generate_sgdet_predictions(targets):
            indices = [targets.index_by_id[image_id] for image_id in batch.objects.ids]
            evaluator.update(targets[indices], batch)
        return evaluator.compute().metrics

    return [compute_metrics]


def prepare_predictions_file(paths: BenchmarkPaths) -> None:
    """Write a 3 GB file of SGDet predictions."""
    batches = synthetic.generate_sgdet_predictions(_generate_test_dataset().split("test"))
    path = paths.temporary_directory / "sgdet.json"
    write_predictions(path, batches, load_standard_vocabulary(), "sgdet", "none")


def score_predictions_file(paths: BenchmarkPaths) -> Workloads:
    """Compute every SGDet metric from that file."""
    dataset = _generate_test_dataset()
    path = paths.temporary_directory / "sgdet.json"
    return [lambda: wb.evaluate_predictions(path, dataset).metrics]


def _generate_test_dataset() -> Dataset:
    graphs = synthetic.generate_graphs(np.random.default_rng(0), TEST_IMAGE_COUNT)
    return Dataset("generated", load_standard_vocabulary(), {"test": graphs})
