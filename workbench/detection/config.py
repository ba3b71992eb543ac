"""The architecture of a Faster R-CNN, as run.json stores it."""

from pydantic import BaseModel, PositiveInt


class Stage(BaseModel, frozen=True):
    """One stage of a ResNet.

    Attributes:
        depth: The block count.
        inner: The channel count inside a block.
        outputs: The channel count of a block's output.
        groups: The group count of a bottleneck's 3 x 3 convolution.
        bottleneck: Whether a block has three convolutions rather than two.
        projects: Whether the first block has a convolution on its shortcut.
        stride_in_1x1: Whether a bottleneck has its stride in its first convolution.
    """

    depth: PositiveInt
    inner: PositiveInt
    outputs: PositiveInt
    groups: PositiveInt = 1
    bottleneck: bool = True
    projects: bool = True
    stride_in_1x1: bool = False


class DetectorShape(BaseModel, frozen=True):
    """The sizes and the input format of a Faster R-CNN; by default, Tang et al.'s ResNeXt-101-FPN.

    Attributes:
        stem: The channel count of the first convolution.
        stages: The backbone's stages.
        pyramid: The channel count of the feature pyramid.
        head: The width of the box head's fc6 and fc7.
        short_side: The length in pixels to which an image's short side is resized.
        long_side: The maximum length of its long side.
        proposals: The number of proposals per image in inference.
        pixel_mean: The RGB mean that is subtracted, on a scale of 0 to 255.
        pixel_deviation: The RGB divisor.
        twin_extractors: Whether the relation head has SGB's attribute extractors.
    """

    stem: PositiveInt = 64
    stages: tuple[Stage, ...] = tuple(
        Stage(depth=depth, inner=width, outputs=width, groups=32)
        for depth, width in ((3, 256), (4, 512), (23, 1024), (3, 2048))
    )
    pyramid: PositiveInt = 256
    head: PositiveInt = 4096
    short_side: PositiveInt = 600
    long_side: PositiveInt = 1000
    proposals: PositiveInt = 1000
    pixel_mean: tuple[float, float, float] = (122.7717, 115.9465, 102.9801)
    pixel_deviation: tuple[float, float, float] = (1, 1, 1)
    twin_extractors: bool = False

    @property
    def standalone_proposals(self) -> int:
        """The proposal count when the detector is scored alone: 2,000 at the paper's size."""
        return 2 * self.proposals
