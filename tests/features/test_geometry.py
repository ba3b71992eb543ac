"""Geometry features."""

import pytest
import torch

from workbench.features.geometry import compute_sgb_geometry


def test_sgb_geometry_divides_by_at_least_100():
    box = torch.tensor([[10.0, 0, 19, 29]])
    block = compute_sgb_geometry(box, box, torch.tensor([[50.0, 40]]))[0, :8]
    assert block.tolist() == pytest.approx([0.1, 0, 0.19, 0.29, 0.15, 0.15, 0.1, 0.3])
