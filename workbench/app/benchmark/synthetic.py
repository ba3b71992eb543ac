"""Random data of Visual Genome's shape and a random model of the paper's size, for benchmarks."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

import workbench as wb
from workbench.common import ragged
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.data.images.files import PhotoFile
from workbench.data.readers.vg150 import (
    CORRUPT_IMAGE_IDS,
    FULL_IMAGE_COUNT,
    load_standard_vocabulary,
)
from workbench.data.writers.annotations import write_vg150
from workbench.decision.predictions import Predictions

CLASS_COUNT = 150
PREDICATE_COUNT = 50
WIDTH, HEIGHT = 800, 600
MIXED_SIZES = (  # common sizes of Flickr images, which pad to seven input sizes
    *((500, 375), (500, 375), (500, 375), (800, 600), (1024, 768)),
    *((500, 333), (500, 333), (1024, 683), (500, 281), (500, 400), (500, 500)),
    *((375, 500), (333, 500)),
)


def generate_graphs(
    rng: np.random.Generator, image_count: int, box_count_range: tuple[int, int] = (4, 20)
) -> SceneGraphs:
    """Generate random scene graphs, without image files.

    Two of three boxes are subjects. Predicates are long-tailed, and depend on the subject's label.
    """
    box_counts = rng.integers(*box_count_range, image_count, endpoint=True)
    image_indices = ragged.compute_group_indices(box_counts)
    corners = rng.uniform(0, 300, (len(image_indices), 2))
    labels = rng.zipf(1.5, len(image_indices)) % CLASS_COUNT + 1
    boxes = np.hstack([corners, corners + rng.uniform(20, 300, corners.shape)])
    subjects = np.flatnonzero(ragged.compute_indices_within_groups(image_indices) % 3 < 2)
    subject_images = image_indices[subjects]
    offsets = ragged.compute_offsets(box_counts)[subject_images]
    sizes = box_counts[subject_images]
    objects = offsets + (subjects - offsets + rng.integers(1, sizes)) % sizes
    predicates = (labels[subjects] + rng.zipf(2, len(subjects))) % PREDICATE_COUNT + 1
    relations = np.column_stack([subjects, objects, predicates])
    return SceneGraphs.from_arrays(range(image_count), box_counts, boxes, labels, relations)


def _generate_scores(rng: np.random.Generator, pair_count: int) -> Array:
    scores = rng.random((pair_count, PREDICATE_COUNT + 1), np.float32) ** 8
    return scores / scores.sum(1, keepdims=True)


def generate_predictions(
    targets: SceneGraphs, rng: np.random.Generator
) -> tuple[SceneGraphs, Predictions]:
    """Return `targets`, and PredCls predictions with random scores for all their pairs."""
    pairs = ragged.enumerate_ordered_pairs(targets.box_counts)
    scores = _generate_scores(rng, len(pairs))
    return targets, Predictions(targets, pairs, scores, scores[:, 0]).sort_pairs()


def generate_visual_genome(image_count: int = FULL_IMAGE_COUNT) -> dict[str, SceneGraphs]:
    """Generate VG150's two splits: at full size, 1.1 million boxes and 620,000 relations."""
    rng = np.random.default_rng(0)
    graphs = generate_graphs(rng, image_count, (2, 19))
    has_relations = rng.random(image_count) < 0.816  # 26,446 of its 32,422 test images
    is_kept = rng.random(len(graphs.relations)) < 0.96
    graphs = replace(
        graphs,
        ids=np.array([str(5000 + index) for index in range(image_count)], object),
        sizes=np.tile(np.array([WIDTH, HEIGHT], np.float32), (image_count, 1)),
        boxes=graphs.boxes.round(),
        relations=graphs.relations[has_relations[graphs.relation_image_indices] & is_kept],
    )
    return {"train": graphs[: image_count * 7 // 10], "test": graphs[image_count * 7 // 10 :]}


def save_visual_genome(directory: Path, image_count: int = FULL_IMAGE_COUNT) -> None:
    """Write `generate_visual_genome` in VG150's layout, with empty image files."""
    stored = generate_visual_genome(image_count)
    numbers = [int(name) for split in stored.values() for name in split.ids]
    write_vg150(
        directory, stored, load_standard_vocabulary(), [f"{number}.jpg" for number in numbers]
    )
    records = [
        {"width": WIDTH, "url": f"https://example.org/people/name/VG_100K/{number}.jpg"}
        | {"height": HEIGHT, "image_id": number, "coco_id": None, "flickr_id": None}
        for number in (*CORRUPT_IMAGE_IDS, *numbers)
    ]
    (directory / "image_data.json").write_text(json.dumps(records))
    (directory / "VG_100K").mkdir()
    for number in numbers:
        (directory / "VG_100K" / f"{number}.jpg").touch()


def generate_sgdet_predictions(
    targets: SceneGraphs, box_count: int = 80, pair_count: int = 100
) -> Iterator[Predictions]:
    """Yield batches of SGDet predictions: shifted true boxes, and random pairs and scores."""
    rng = np.random.default_rng(0)
    all_pairs = ragged.enumerate_ordered_pairs(np.array([box_count]))
    image_scores = _generate_scores(rng, pair_count)
    for start in range(0, len(targets), 16):
        batch = targets[start : start + 16]
        counts = np.full(len(batch), box_count)
        image_indices = ragged.compute_group_indices(counts)
        rows = batch.box_offsets[image_indices] + rng.integers(batch.box_counts[image_indices])
        boxes = batch.boxes[rows] + np.tile(rng.normal(0, 30, (len(rows), 2)), 2)
        objects = batch.replace_boxes(counts, boxes, batch.labels[rows], rng.random(len(rows)))
        offsets = ragged.compute_offsets(counts)[:, None, None]
        pairs = rng.choice(all_pairs, pair_count, replace=False) + offsets
        scores = np.tile(image_scores, (len(batch), 1))
        yield Predictions(objects, pairs.reshape(-1, 2), scores, scores[:, 0]).sort_pairs()


def generate_images(
    directory: Path, image_count: int, has_mixed_sizes: bool = False
) -> SceneGraphs:
    """Write JPEGs of smooth noise, 800 x 600 with 12 boxes each.

    With `has_mixed_sizes`, they have the sizes of `MIXED_SIZES` and 4 to 20 boxes, 12 on average.
    """
    rng = np.random.default_rng(0)
    paths = [str(directory / f"{image}.jpg") for image in range(image_count)]
    for path in paths:
        noise = Image.fromarray(rng.integers(256, size=(30, 40, 3), dtype=np.uint8))
        size = MIXED_SIZES[rng.integers(len(MIXED_SIZES))] if has_mixed_sizes else (WIDTH, HEIGHT)
        noise.resize(size).save(path)
    return replace(
        generate_graphs(rng, image_count, (4, 20) if has_mixed_sizes else (12, 12)),
        images=np.array([*map(PhotoFile, paths)]),
        sizes=np.tile(np.array([WIDTH, HEIGHT], np.float32), (image_count, 1)),
    )


def save_random_model(directory: Path, model: str = "motifs") -> None:
    """Write a run of the paper's size with random weights, which serves all three tasks."""
    import torch

    from workbench.common.weights import write_weights
    from workbench.detection.config import DetectorShape
    from workbench.runs.storage.build import build_model
    from workbench.runs.storage.metadata import WEIGHTS_FILENAME, RunMetadata

    settings = wb.Settings.create(preset="paper", model=model)
    metadata = RunMetadata(
        settings=settings, vocabulary=load_standard_vocabulary(), shape=DetectorShape()
    )
    metadata.status = "finished"
    metadata.reason = "Random weights."
    metadata.imported = True
    torch.manual_seed(0)
    weights = build_model(metadata, torch.device("cpu")).state_dict()
    weights["trained"][:] = True
    write_weights(
        directory / WEIGHTS_FILENAME, {name: x.nan_to_num_() for name, x in weights.items()}
    )
    metadata.write(directory)
