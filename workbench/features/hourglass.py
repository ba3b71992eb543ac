"""The stacked hourglass backbone of Pixels2Graphs, which gives a feature map and two heatmaps."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

STRIDE = 8  # input pixels per side of a cell
MAX_DEPTH = 4  # of an hourglass


@dataclass(frozen=True)
class HourglassConfig:
    """The layer sizes that a preset fixes. Ratios are multiples of the main channel count.

    Attributes:
        stem_ratios: The stem's channel counts: the first at stride 2, the others at stride 4.
        inner_ratio: The channel count of an hourglass's lower levels.
        box_map_kernel_size: The kernel size of the first convolution on the box maps.
        has_batch_norm: Whether batch normalization and a ReLU precede every convolution.
    """

    stem_ratios: tuple[float, ...]
    inner_ratio: float
    box_map_kernel_size: int
    has_batch_norm: bool


class HourglassOutput(NamedTuple):
    """The outputs for B images, on a grid with G cells per side.

    Attributes:
        features: (B, G, G, channels) feature map.
        heatmaps: (2, B, G * G) float32 logits of an object and of a relation, in row-major order.
    """

    features: Tensor
    heatmaps: Tensor


def build_convolution(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
) -> nn.Conv2d:
    """Build a convolution with "same" padding and Xavier-uniform weights."""
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2)
    # Without normalization, torch's default initialization makes the activations vanish.
    nn.init.xavier_uniform_(layer.weight)
    return layer


def build_preactivation_block(
    in_channels: int, out_channels: int, has_batch_norm: bool, kernel_size: int = 3
) -> nn.Sequential:
    """Build optional batch normalization, a ReLU and a convolution."""
    norm = nn.BatchNorm2d(in_channels) if has_batch_norm else nn.Identity()
    return nn.Sequential(norm, nn.ReLU(), build_convolution(in_channels, out_channels, kernel_size))


class Hourglass(nn.Module):
    """A skip branch, plus a branch at half the resolution that nests `depth` - 1 more levels."""

    def __init__(
        self, channels: int, inner_channels: int, depth: int, has_batch_norm: bool
    ) -> None:
        super().__init__()

        def build_layer(in_channels: int, out_channels: int) -> nn.Module:
            if has_batch_norm:
                return build_preactivation_block(in_channels, out_channels, has_batch_norm)
            return build_convolution(in_channels, out_channels)  # the authors' code has no ReLU

        self.skip = build_layer(channels, channels)
        self.lower = nn.Sequential(
            nn.MaxPool2d(2),
            build_layer(channels, inner_channels),
            Hourglass(inner_channels, inner_channels, depth - 1, has_batch_norm)
            if depth > 1
            else build_layer(inner_channels, inner_channels),
            build_layer(inner_channels, channels),
        )

    def forward(self, inputs: Tensor) -> Tensor:
        """Map (B, channels, H, W) to the same shape."""
        skipped = self.skip(inputs)
        return skipped + F.interpolate(self.lower(inputs), inputs.shape[2:], mode="bilinear")


class StackedHourglass(nn.Module):
    """A stem and a sequence of hourglasses, whose outputs are averaged.

    Args:
        input_side: The side of the square input, in pixels.
        channels: The main channel count.
        stack_count: The number of hourglasses.
        box_map_channels: The channel count of the box maps.
        config: The other layer sizes.
    """

    def __init__(
        self,
        input_side: int,
        channels: int,
        stack_count: int,
        box_map_channels: int,
        config: HourglassConfig,
    ) -> None:
        super().__init__()
        has_batch_norm = config.has_batch_norm
        inner_channels = round(channels * config.inner_ratio)
        stem_channels = [max(1, round(channels * ratio)) for ratio in config.stem_ratios]
        # The lowest level keeps at least 2 x 2 cells.
        depth = min(MAX_DEPTH, (input_side // STRIDE).bit_length() - 2)

        def build_block(in_channels: int, out_channels: int, kernel_size: int = 3) -> nn.Module:
            return build_preactivation_block(in_channels, out_channels, has_batch_norm, kernel_size)

        self.stem = nn.Sequential(
            build_convolution(3, stem_channels[0], 7, stride=2),
            nn.MaxPool2d(3, 2, padding=1),
            *(build_block(*sizes) for sizes in pairwise(stem_channels)),
            nn.MaxPool2d(2),
            build_block(stem_channels[-1], channels),
            build_block(channels, channels),
        )
        self.hints = nn.Sequential(
            build_convolution(box_map_channels, channels, config.box_map_kernel_size),
            build_block(channels, channels),
        )
        self.stacks = nn.ModuleList(
            nn.Sequential(
                Hourglass(channels, inner_channels, depth, has_batch_norm),
                build_block(channels, channels),
            )
            for _ in range(stack_count)
        )
        self.features = nn.ModuleList(
            build_convolution(channels, channels, 1) for _ in range(stack_count)
        )
        self.heat = nn.ModuleList(build_block(channels, 2, 1) for _ in range(stack_count))
        self.carries = nn.ModuleList(
            build_block(channels, channels) for _ in range(stack_count - 1)
        )

    def forward(self, pixels: Tensor, box_maps: Tensor | None) -> HourglassOutput:
        """Compute the feature map and the heatmaps.

        Args:
            pixels: (B, 3, input_side, input_side) RGB in [0, 1].
            box_maps: (B, box_map_channels, G, G) maps of the given boxes; None in SGDet.
        """
        inputs = self.stem(pixels)
        if box_maps is not None:
            inputs = inputs + self.hints(box_maps)
        features, heatmaps = [], []
        for index, stack in enumerate(self.stacks):
            outputs = stack(inputs)
            features.append(self.features[index](outputs).permute(0, 2, 3, 1))
            heatmaps.append(self.heat[index](outputs).flatten(2).transpose(0, 1))
            if index < len(self.carries):
                inputs = inputs + self.carries[index](outputs)
        return HourglassOutput(torch.stack(features).mean(0), torch.stack(heatmaps).float().mean(0))
