"""The fc6 and fc7 layers of an SGB relation head that was trained with `MODEL.ATTRIBUTE_ON`."""

import torch
from torch import Tensor, nn

from workbench.detection.config import DetectorShape
from workbench.detection.faster_rcnn import build_box_extractor


class TwinExtractor(nn.Module):
    """An object extractor and an attribute extractor, each with an fc7 of half the width."""

    def __init__(self, shape: DetectorShape) -> None:
        super().__init__()
        self.channel_count = shape.pyramid
        self.object, self.attribute = build_box_extractor(shape), build_box_extractor(shape)
        for extractor in self.object, self.attribute:
            extractor.fc7 = nn.Linear(shape.head, shape.head // 2)

    def forward(self, pooled: Tensor) -> Tensor:
        """Concatenate the outputs of both extractors, the attribute extractor's last.

        Args:
            pooled: (N, channels, 7, 7) regions. With `shape.pyramid` channels, both extractors
                read all of them. With twice as many, each reads its own half.

        Returns:
            (N, shape.head) features.
        """
        halves = pooled.split(self.channel_count, dim=1)
        return torch.cat([self.object(halves[0]), self.attribute(halves[-1])], dim=1)
