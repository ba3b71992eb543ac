"""Builders of small scene graphs, predictions and batches."""

import numpy as np

import workbench as wb
from workbench.batching.batch import collate_batch
from workbench.decision.effects import compute_effect_logits

VOCABULARY = wb.Vocabulary.from_names(["man", "horse", "hat"], ["on", "riding", "wearing"])
MAN, HORSE, HAT = ON, RIDING, WEARING = 1, 2, 3
BOXES = [[0, 0, 9, 9], [20, 0, 29, 9], [40, 0, 49, 9]]


def build_scene(relations, id="a", boxes=BOXES, labels=(MAN, HORSE, HAT)):
    """Return one image with `relations`, by default between a man, a horse and a hat."""
    return wb.SceneGraphs.single(id, boxes, labels, relations)


def build_batch(module, graphs, task="predcls", flip=False):
    """Return a device batch for a feature extractor or a Faster R-CNN."""
    batch = collate_batch(graphs, module.preprocessor, task, np.full(len(graphs), flip))
    return batch.to(module.device)


def extract_objects(extractor, graphs, task="predcls", flip=False):
    """Run a feature extractor on `graphs`."""
    return extractor(build_batch(extractor, graphs, task, flip))


def build_predictions(objects, triplets, background=0.1):
    """Return predictions for one image from ranked (subject, object, predicate, score) rows."""
    scores = np.zeros((len(triplets), 4), np.float32)
    scores[:, 0] = background
    for row, (_, _, predicate, score) in zip(scores, triplets, strict=True):
        row[predicate] = score
    pairs = np.array([triplet[:2] for triplet in triplets], int).reshape(-1, 2)
    return wb.Predictions(objects, pairs, scores, scores[:, 0])


def evaluate_images(*images, task="predcls", protocol="release", seen=()):
    """Return the scores of (targets, predictions) pairs; `seen` lists the training triplets."""
    evaluator = wb.Evaluator(VOCABULARY, task, wb.ZeroShot(np.reshape(seen, (-1, 3))), protocol)
    for targets, predictions in images:
        evaluator.update(targets, predictions)
    return evaluator.compute()


def generate_scenes(rng, count, classes=3, predicates=3, boxes=(2, 7), prefix=""):
    """Return `count` random images, each with a box count in the half-open range `boxes`."""
    scenes = []
    for index in range(count):
        box_count = rng.integers(*boxes)
        top_left = rng.uniform(0, 60, (box_count, 2))
        bottom_right = top_left + rng.uniform(30, 90, (box_count, 2))
        corners = np.hstack([top_left, bottom_right]).round()
        relations = [
            (*rng.choice(box_count, 2, replace=False), rng.integers(1, predicates + 1))
            for _ in range(box_count)
        ]
        labels = rng.integers(1, classes + 1, box_count)
        scenes.append(wb.SceneGraphs.single(f"{prefix}{index}", corners, labels, relations))
    return wb.SceneGraphs.concat(scenes)


def generate_dataset(seed=0, vocabulary=VOCABULARY):
    """Return a random dataset with 30 training and 8 test images, without image files."""
    rng = np.random.default_rng(seed)
    class_count = len(vocabulary.classes) - 1
    predicate_count = len(vocabulary.predicates) - 1
    stored = {
        split: generate_scenes(rng, image_count, class_count, predicate_count, prefix=split)
        for split, image_count in (("train", 30), ("test", 8))
    }
    return wb.Dataset("random", vocabulary, stored)


def record_effect_logits(run, graphs, effect):
    """Return the (P, R) logits of `effect` for all pairs of `graphs`."""
    logits = [compute_effect_logits(evidence, effect) for evidence in run.record(graphs)]
    return np.concatenate(logits)
