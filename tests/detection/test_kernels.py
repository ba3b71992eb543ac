"""The detector's batched operations, against direct use of torchvision's."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torchvision import ops as torchvision_ops
from torchvision.models.detection._utils import Matcher

from tests.support.builders import build_scene
from workbench.common.boxes import compute_iou
from workbench.data.graphs import SceneGraphs
from workbench.detection import losses
from workbench.detection.backbone import FoldedConv
from workbench.detection.fpn import FeaturePyramids, PyramidNetwork
from workbench.detection.postprocessing import select_detections
from workbench.detection.rpn import select_proposals

INCLUSIVE_OFFSET = torch.tensor([0, 0, 1, 1])


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


def generate_boxes(*shape, low=0, high=100, side=60):
    corner = low + torch.rand(*shape, 2) * (high - low)
    return torch.cat([corner, corner + torch.rand(*shape, 2) * side], -1)


def test_pooling_matches_torchvision_roi_align_including_out_of_bounds_boxes():
    def generate_pyramid(count, height, width):
        sides = [(height >> level, width >> level) for level in range(5)]
        return [torch.randn(count, 3, *side, requires_grad=True) for side in sides]

    groups = [generate_pyramid(2, 16, 32), generate_pyramid(1, 48, 16)]
    pyramids, locations = FeaturePyramids(groups, [[0, 2], [1]]), [(0, 0), (1, 0), (0, 1)]
    boxes, image = generate_boxes(60, low=-30, high=150, side=120), torch.arange(60) % 3
    boxes[:6, 2:] = boxes[:6, :2]

    def pool_reference(box, index):
        group, row = locations[index]
        maps = [x[row][None] for x in groups[group][:4]]
        parts = [
            torchvision_ops.roi_align(x, [box[None]], 7, 0.25 / 2**n, 2) for n, x in enumerate(maps)
        ]
        return torch.cat(parts, 1)

    actual, expected = (
        pyramids.pool_all_levels(boxes, image),
        torch.cat([*map(pool_reference, boxes, image)]),
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    gradients = [torch.autograd.grad(x.square().sum(), groups[1][1])[0] for x in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)
    squares = torch.tensor([[0, 0, side - 1.0, side - 1] for side in (9, 111, 112, 224, 448, 999)])
    all_levels, selected = (
        pyramids.pool_all_levels(squares, image[:6]),
        pyramids.pool_boxes(squares, image[:6]),
    )
    assert torch.equal(selected, all_levels.unflatten(1, (4, 3))[range(6), [0, 0, 1, 2, 3, 3]])


def test_pyramid_matches_torchvision_including_deferred_p2_convolution():
    network, widths = PyramidNetwork([3, 4, 5, 6], 8), enumerate([3, 4, 5, 6])
    for parameter in network.parameters():
        parameter.data.normal_(0, 0.2)
    maps = [torch.randn(2, width, 16 >> level, 24 >> level) for level, width in widths]
    expected = [
        *torchvision_ops.FeaturePyramidNetwork.forward(network, dict(enumerate(maps))).values()
    ]
    torch.testing.assert_close(network(maps, False), [*expected, F.max_pool2d(expected[-1], 1, 2)])
    dense = FeaturePyramids([expected], [[1, 0]])
    sparse = FeaturePyramids([network(maps, True)], [[1, 0]], network.layer_blocks[0][0])
    boxes, image = generate_boxes(40, low=-30, high=90, side=200), torch.arange(40) % 2
    for pool in FeaturePyramids.pool_boxes, FeaturePyramids.pool_all_levels:
        torch.testing.assert_close(pool(sparse, boxes, image), pool(dense, boxes, image))
        assert pool(sparse, boxes[:0], image[:0]).shape == pool(dense, boxes, image)[:0].shape


@pytest.mark.parametrize("spread", [5, 300])  # dense boxes require more than the first NMS attempt
def test_proposals_match_full_per_level_nms(spread):
    boxes, scores, count = (
        generate_boxes(2, 2, 200, high=spread) + 10 * INCLUSIVE_OFFSET,
        torch.randn(2, 2, 200),
        12,
    )
    levels = [
        torch.cat([b, 0 * b, s[..., None], torch.full_like(s, level)[..., None]], 2)
        for level, (b, s) in enumerate(zip(boxes, scores, strict=True))
    ]
    actual, is_valid = select_proposals(levels, torch.full((2, 2), 999.0), count)
    for image in range(2):
        kept_boxes = []
        for selected, score in zip(boxes[:, image], scores[:, image], strict=True):
            score, rows = score.topk(6 * count)
            kept_boxes += [
                (score[index], selected[rows[index]])
                for index in torchvision_ops.nms(selected[rows] + INCLUSIVE_OFFSET, score, 0.7)
            ]
        best = [box for _, box in sorted(kept_boxes, key=lambda pair: -pair[0])[:count]]
        torch.testing.assert_close(
            actual[image][is_valid[image]], torch.stack(best), atol=1e-3, rtol=0
        )


@pytest.mark.parametrize(
    ("max_boxes", "score_threshold"), [(5, 0), (30, 0), (30, 0.1), (500, 0.02)]
)
def test_detections_match_per_class_nms(max_boxes, score_threshold):
    probabilities, boxes = (2 * torch.randn(2, 80, 30)).softmax(2), generate_boxes(2, 80, 30)
    kept_scores = torch.zeros_like(probabilities)
    for image, label in np.ndindex(2, 30):
        scores = probabilities[image, :, label]
        kept = torchvision_ops.nms(boxes[image, :, label] + INCLUSIVE_OFFSET, scores, 0.3)
        kept_scores[image, kept, label] = (
            scores[kept] * (scores[kept] > score_threshold) * (label > 0)
        )
    best, classes = kept_scores.max(2)
    best[best < best.topk(min(max_boxes, 80)).values[:, -1:]] = 0
    scores, labels = select_detections(probabilities, boxes, max_boxes, score_threshold)
    assert torch.equal(scores, best)
    assert torch.equal(labels[best > 0], classes[best > 0])


@pytest.mark.parametrize(("iou_threshold", "allow_low_quality"), [(0.7, True), (0.5, False)])
def test_box_matching_equals_torchvision(iou_threshold, allow_low_quality):
    target, boxes = generate_boxes(5), generate_boxes(2, 300)
    targets = SceneGraphs.concat(
        [build_scene([], boxes=x.numpy(), labels=[1] * len(x)) for x in target.split([3, 2])]
    )
    actual = losses.match_boxes(boxes, target, targets, iou_threshold, allow_low_quality)
    for image, (first, selected) in enumerate([(0, target[:3]), (3, target[3:])]):
        expected = Matcher(iou_threshold, 0.3, allow_low_quality)(
            compute_iou(selected[:, None], boxes[image])
        )
        assert torch.equal(actual[image], expected + first * (expected >= 0))


def test_sample_is_at_most_half_positive_and_excludes_ignored_boxes():
    matches = torch.tensor([[0] * 10 + [-1] * 10, [0] * 2 + [-1] * 18, [0] + [-1] * 2 + [-2] * 17])
    image, row = losses.sample_boxes(matches, 8)
    kinds = [matches[index, row[image == index]].tolist() for index in range(3)]
    assert kinds == [[0] * 4 + [-1] * 4, [0] * 2 + [-1] * 6, [0, -1, -1]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_frozen_convolution_matches_reference_at_any_size_and_after_weight_updates(dtype):
    layer = FoldedConv(16, 16, 3, groups=2).requires_grad_(False)
    for side in 12, 7:
        x, residual = torch.randn(2, 1, side, 9, 16).permute(0, 1, 4, 2, 3)
        expected = torch.conv2d(x, layer.weight, layer.bias, padding=1, groups=2)
        with torch.autocast("cpu", enabled=dtype != torch.float32):
            actual = (
                layer(x, relu=False),
                layer(x),
                layer(x, residual=residual.to(dtype, copy=True)),
            )
        for output, target in zip(
            actual, (expected, expected.relu(), (expected + residual).relu()), strict=True
        ):
            assert output.dtype == dtype
            torch.testing.assert_close(
                output.float(), target, atol=30 * torch.finfo(dtype).eps, rtol=0
            )
        layer.load_state_dict(FoldedConv(16, 16, 3, groups=2).state_dict())
