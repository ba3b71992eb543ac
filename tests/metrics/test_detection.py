"""Detection mAP."""

import numpy as np
import pytest
from faster_coco_eval import COCO, COCOeval_faster

import workbench as wb
from tests.support.builders import BOXES, HAT, MAN, build_scene
from workbench.metrics.detection import compute_mean_average_precision


def test_detection_map_of_a_worked_example():
    targets = build_scene([], labels=[MAN, MAN, HAT])
    # man: a miss, then one of the two is found, so precision is 1/2 at 51 of 101 recall points
    detections = targets.replace_boxes(
        [3], [[70, 70, 79, 79], BOXES[0], BOXES[2]], [MAN, MAN, HAT], [0.9, 0.8, 0.5]
    )
    assert compute_mean_average_precision(targets, detections) == pytest.approx(
        100 * (0.5 * 51 / 101 + 1) / 2
    )
    assert compute_mean_average_precision(targets, targets) == pytest.approx(100)


def generate_boxes(rng, box_counts):
    """Return boxes on a coarse grid with few scores, so that many IoUs and scores are equal."""
    corners = 5 * rng.integers(3, size=(sum(box_counts), 2))
    boxes = np.hstack([corners, corners + 5 * rng.integers(2, 5, corners.shape) - 1])
    labels = rng.choice([1, 1, 1, 2, 3], len(boxes))
    scores = rng.integers(0, 8, len(boxes)) / 8
    return wb.SceneGraphs.from_arrays(
        range(len(box_counts)), box_counts, boxes, labels, scores=scores
    )


def convert_to_coco(graphs):
    rows = zip(graphs.box_image_indices, graphs.labels, graphs.scores, graphs.boxes, strict=True)
    annotations = [
        {"id": number, "image_id": int(image), "category_id": int(label), "score": float(score)}
        | {"bbox": [*box[:2].tolist(), *(box[2:] - box[:2] + 1).tolist()], "area": 1, "iscrowd": 0}
        for number, (image, label, score, box) in enumerate(rows, 1)
    ]
    images = [{"id": index} for index in range(len(graphs))]
    categories = [{"id": label} for label in (1, 2, 3)]
    return COCO({"images": images, "categories": categories, "annotations": annotations})


@pytest.mark.parametrize("seed", range(20))
def test_detection_map_equals_that_of_the_coco_evaluator(seed):
    rng = np.random.default_rng(seed)
    targets = generate_boxes(rng, [*rng.integers(0, 9, 6), 30])
    detections = generate_boxes(rng, [*rng.integers(0, 12, 6), 250 * (seed % 2)])
    evaluator = COCOeval_faster(convert_to_coco(targets), convert_to_coco(detections), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    precisions = evaluator.eval["precision"][0, :, :, 0, -1]  # IoU 0.5, any area, 100 detections
    expected = 100 * precisions[precisions >= 0].mean()
    assert compute_mean_average_precision(targets, detections) == pytest.approx(expected, abs=1e-9)
