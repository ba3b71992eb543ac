"""Box pooling from integral images."""

import pytest
import torch
from torch.nn import functional as F

from workbench.features.integral_images import build_integral_images


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
def test_pooled_boxes_are_exact_means(dtype, tolerance):
    generator = torch.Generator().manual_seed(0)
    maps = [torch.randn(*size, 3, generator=generator).double() + 5 for size in ((4, 6), (5, 2))]
    corners = torch.tensor([[0, 0, 60, 60], [7, 11, 43, 29], [58, 1, 60, 2], [20, 15, 30, 45]])
    pooled = build_integral_images([x[None] for x in maps], dtype).pool_boxes(
        (corners.double() / 60).expand(2, -1, -1), torch.tensor([1, 0])
    )
    for feature_map, actual in zip(maps[::-1], pooled, strict=True):
        fine = F.interpolate(feature_map.permute(2, 0, 1)[None], (60, 60), mode="nearest-exact")[0]
        expected = [fine[:, y1:y2, x1:x2].mean((1, 2)) for x1, y1, x2, y2 in corners]
        torch.testing.assert_close(actual.double(), torch.stack(expected), atol=tolerance, rtol=0)
