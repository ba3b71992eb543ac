"""Benchmark cases of a model of Tang et al.'s size, with random weights."""

from collections import deque

import workbench as wb
from workbench.app.benchmark import synthetic
from workbench.app.benchmark.workloads import BenchmarkPaths, Workloads
from workbench.data.readers.vg150 import load_standard_vocabulary

RUN_NAME = "paper"
STREAM_IMAGE_COUNT = 288  # of mixed sizes, in one repetition of a throughput case


def prepare_model(paths: BenchmarkPaths) -> None:
    """Write the model's run, unless an earlier case has."""
    if not (paths.temporary_directory / RUN_NAME).exists():
        synthetic.save_random_model(paths.temporary_directory / RUN_NAME)


def predict_image(task: str, effect: str | None, paths: BenchmarkPaths) -> Workloads:
    """Predict one image from its JPEG file, with `effect` or, if it is None, with every effect."""
    run = wb.Run(paths.temporary_directory / RUN_NAME, task=task, score_threshold=0)
    image = synthetic.generate_images(paths.temporary_directory, 1)
    if effect:
        return [lambda: list(run.predict(image, wb.Decision(effect)))]
    decisions = [wb.Decision(name) for name in run.effects]
    return [
        lambda: [decision(evidence) for evidence in run.record(image) for decision in decisions]
    ]


def predict_stream(paths: BenchmarkPaths) -> Workloads:
    """Predict SGDet with TDE on images of mixed sizes."""
    directory = paths.temporary_directory
    run = wb.Run(directory / RUN_NAME, task="sgdet", score_threshold=0)
    images = synthetic.generate_images(directory, STREAM_IMAGE_COUNT, has_mixed_sizes=True)
    return [lambda: deque(run.predict(images, wb.Decision("tde")), maxlen=0)]


def train_steps(batch_size: int, step_count: int, paths: BenchmarkPaths) -> Workloads:
    """Take PredCls training steps as `train` does, without validation and checkpoints."""
    from workbench.engine.reproducibility import use_seed
    from workbench.runs.training.initialization import initialize_from_checkpoint
    from workbench.runs.training.train import TrainingJob

    directory = paths.temporary_directory
    image_count = batch_size * max(step_count, 5)
    images = synthetic.generate_images(directory, image_count + 1, has_mixed_sizes=step_count > 1)
    splits = {"train": images[1:], "val": images[0]}
    dataset = wb.Dataset("generated", load_standard_vocabulary(), splits)
    state = initialize_from_checkpoint(directory / RUN_NAME, dataset, {"batch_size": batch_size})
    trainer = TrainingJob(state, dataset, directory).build_trainer()
    batches = iter(trainer.load_batches(0))
    return [use_seed(0)(lambda: [trainer.train_step(next(batches)) for _ in range(step_count)])]
