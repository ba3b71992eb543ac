"""Faster R-CNN's flipped inputs and training losses, against torchvision's target assignment."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F
from torchvision.models.detection._utils import BoxCoder, Matcher
from torchvision.ops import box_iou

import workbench as wb
from tests.support.builders import HAT, MAN, build_batch
from workbench.common.boxes import flip_boxes
from workbench.detection import losses
from workbench.detection.config import DetectorShape, Stage
from workbench.detection.faster_rcnn import FasterRCNN
from workbench.detection.rpn import BOX, DELTAS, OBJECTNESS
from workbench.engine.reproducibility import use_seed


@pytest.fixture(autouse=True)
def _seed_random_generators():
    with use_seed(0):
        yield


@pytest.fixture
def detector():
    stages = (Stage(depth=1, inner=4, outputs=4),) * 4
    sizes = {"stem": 4, "pyramid": 4, "head": 8, "short_side": 96, "long_side": 128}
    return FasterRCNN(DetectorShape(stages=stages, **sizes), class_count=4)


def create_noise_image(path, flip=False):
    pixels = np.random.default_rng(0).integers(256, size=(96, 120, 3), dtype=np.uint8)
    Image.fromarray(pixels[:, ::-1] if flip else pixels).save(path)
    boxes = [[10, 10, 52, 40], [60, 30, 100, 90]]
    return wb.load_photos(path).replace_boxes([2], boxes, [MAN, HAT], [1, 1])


def compute_reference_targets(target_boxes, boxes, matcher, weights):
    target_boxes, boxes = (x + torch.tensor([0, 0, 1, 1]) for x in (target_boxes, boxes))
    match = matcher(box_iou(target_boxes, boxes))
    return match, BoxCoder(weights).encode_single(target_boxes[match.clamp(min=0)], boxes)


def test_flipped_batch_equals_flipped_image_and_boxes(detector, tmp_path):
    graphs = create_noise_image(tmp_path / "a.png")
    batch = build_batch(detector, graphs, flip=True)
    actual = detector.compute_pyramids(batch)
    expected = detector.compute_pyramids(
        build_batch(detector, create_noise_image(tmp_path / "b.png", flip=True))
    )
    torch.testing.assert_close(actual.groups, expected.groups)
    assert batch.boxes[0].tolist() == [67, 10, 109, 40]
    assert flip_boxes(np.array([0, 0, 9, 5]), 10).tolist() == [0, 0, 9, 5]


@torch.no_grad()
def test_losses_match_reference_when_every_box_is_sampled(detector, tmp_path, monkeypatch):
    monkeypatch.setattr(losses, "ANCHOR_SAMPLE_COUNT", 10**6)
    batch = build_batch(detector, graphs := create_noise_image(tmp_path / "a.png"))
    pyramids, target_boxes = detector.compute_pyramids(batch), torch.tensor(graphs.boxes)
    anchors = torch.cat(levels := detector.rpn(pyramids), 1)[0]
    match, targets = compute_reference_targets(
        target_boxes, anchors[:, BOX], Matcher(0.7, 0.3, True), (1, 1, 1, 1)
    )
    x1, y1, x2, y2 = anchors[:, BOX].T
    is_sampled = (match != -2) & (x1 >= 0) & (y1 >= 0) & (x2 < 120) & (y2 < 96)
    anchors, is_positive, targets = anchors[is_sampled], match[is_sampled] >= 0, targets[is_sampled]
    errors = F.smooth_l1_loss(anchors[:, DELTAS], targets, reduction="none", beta=1 / 9)
    expected = {
        "objectness": F.binary_cross_entropy(anchors[:, OBJECTNESS].sigmoid(), is_positive.float()),
        "anchor_boxes": (errors.sum(1) * is_positive).mean(),
    }

    boxes, is_valid = detector.propose_boxes(levels, batch, 500, add_targets=True)
    match, targets = compute_reference_targets(
        target_boxes, boxes[is_valid], Matcher(0.5, 0.3), (10, 10, 5, 5)
    )
    boxes, targets, match = (x[match != -2] for x in (boxes[is_valid], targets, match))
    classes = torch.tensor([MAN, HAT, 0])[match]
    features = detector.extractor(pyramids.pool_boxes(boxes, 0 * match))
    deltas = detector.regressor(features).view(-1, 4, 4)[range(len(boxes)), classes]
    errors = F.smooth_l1_loss(deltas, targets, reduction="none")
    expected["classes"] = F.cross_entropy(detector.classifier(features), classes)
    expected["class_boxes"] = (errors.sum(1) * (classes > 0)).mean()
    torch.testing.assert_close(losses.DetectorLoss(detector, 500, 10**6)(batch), expected)
