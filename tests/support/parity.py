"""The outputs that SGB recorded for ten small checkpoints, and checks against them."""

from functools import cache

import numpy as np
import torch

import workbench as wb
from tests.support.paths import PARITY_DIRECTORY
from workbench.common.weights import read_tensors

PARITY_DATASET = PARITY_DIRECTORY / "vg"
MOTIFS_CHECKPOINT = PARITY_DIRECTORY / "checkpoints" / "motifs-sum.pth"
PARITY_MODELS = [
    f"{context}-{fusion}"
    for context in ("motifs", "vctree", "vtranse")
    for fusion in ("sum", "gate")
]
PARITY_HEADS = ["plain-motifs", "plain-vctree", "transformer", "penet"]  # without effects
PARITY_TASKS = ["predcls", "sgcls", "sgdet"]
PARITY_EFFECTS = ["none", "tde", "te", "nie"]
PREDICTOR_PREFIX = "roi_heads.relation.predictor."


def read_sgb_tensors(model="motifs-sum"):
    content = read_tensors(PARITY_DIRECTORY / "checkpoints" / f"{model}.pth")["model"]
    return {name.removeprefix("module."): tensor for name, tensor in content.items()}


def save_sgb_checkpoint(tmp_path, tensors):
    torch.save({"model": tensors, "iteration": 1}, tmp_path / "model.pth")
    return tmp_path / "model.pth"


@cache
def load_parity_cases(model):
    return dict(np.load(PARITY_DIRECTORY / "expected" / f"{model}.npz"))


def list_top_triplets(boxes, labels, pairs, scores):
    return [
        (boxes[pair].ravel(), (*labels[pair], row[1:].argmax()))
        for pair, row in zip(pairs[:50], scores, strict=False)
    ]


def check_parity_image(model, task, effect, image_id, boxes, labels, label_scores, pairs, scores):
    """Assert that one image's predictions match SGB's.

    Returns:
        The number of cases checked: 0 if SGB's output was not recorded for this image, or else 1.
    """
    cases = load_parity_cases(model)
    key = f"{task}/{image_id}"
    if f"{key}/{effect}/pairs" not in cases:
        return 0
    expected_boxes = cases[f"{key}/boxes"]
    expected_labels = cases[f"{key}/labels"]
    expected_pairs = cases[f"{key}/{effect}/pairs"]
    expected_scores = cases[f"{key}/{effect}/predicate_scores"]
    if task == "sgdet":
        actual = list_top_triplets(boxes, labels, pairs, scores)
        expected = list_top_triplets(
            expected_boxes, expected_labels, expected_pairs, expected_scores
        )
        match_count = sum(
            any(
                triplet == expected_triplet and np.abs(corners - expected_corners).max() <= 1
                for corners, triplet in actual
            )
            for expected_corners, expected_triplet in expected
        )
        assert match_count >= 45, (key, effect)
        return 1
    np.testing.assert_array_equal(labels, expected_labels)
    np.testing.assert_allclose(boxes, expected_boxes, atol=1e-2)
    np.testing.assert_allclose(label_scores, cases[f"{key}/label_scores"], atol=1e-3, rtol=0)
    order = np.lexsort(pairs.T)
    expected_order = np.lexsort(expected_pairs.T)
    np.testing.assert_array_equal(pairs[order], expected_pairs[expected_order])
    np.testing.assert_allclose(scores[order], expected_scores[expected_order], atol=1e-3, rtol=0)
    triplet_scores = label_scores[pairs].prod(1) * scores[:, 1:].max(1)
    assert (np.diff(triplet_scores) <= 1e-6).all()
    return 1


def count_parity_cases(model, task, effect):
    keys = load_parity_cases(model)
    return sum(key.startswith(task) and key.endswith(f"/{effect}/pairs") for key in keys)


def assert_api_parity(model, task):
    """Assert that `Run.predict` matches every recorded case of a model and a task."""
    checkpoint = PARITY_DIRECTORY / "checkpoints" / f"{model}.pth"
    run = wb.Run(checkpoint, PARITY_DATASET, task=task, precision="fp32")
    for effect in ["none"] if model in PARITY_HEADS else PARITY_EFFECTS:
        predictions = wb.Predictions.concat(list(run.predict(run.split(), wb.Decision(effect))))
        checked_count = 0
        for image_id in predictions.objects.ids:
            image = predictions[image_id]
            objects = image.objects
            arrays = objects.boxes, objects.labels, objects.scores, image.pairs
            checked_count += check_parity_image(
                model, task, effect, image_id, *arrays, image.predicate_scores
            )
        assert checked_count == count_parity_cases(model, task, effect) > 0
