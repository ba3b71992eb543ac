"""Host-side preprocessing for Faster R-CNN: resizing, flipping and grouping by size."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image

from workbench.batching.batch import PreprocessedInputs, ResizeTransform
from workbench.batching.loader import map_images
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs, open_image
from workbench.detection.config import DetectorShape

STRIDE = 32  # of the backbone's last stage


def compute_input_size(width: int, height: int, short_side: int, long_side: int) -> tuple[int, int]:
    """Return the resized width and height: `short_side`, unless the other exceeds `long_side`."""
    short, long = sorted((width, height))
    if short_side * long / short > long_side:
        short_side = max(1, round(long_side * short / long))
    size = short_side, int(short_side * long / short)
    return size if width < height else size[::-1]


def compute_padded_sizes(sizes: Array) -> Array:
    """Round (B, 2) image sizes up to multiples of the backbone's stride, as int64."""
    return -(-sizes.astype(np.int64) // STRIDE) * STRIDE


def group_images(sizes: Array, by_orientation: bool) -> list[list[int]]:
    """Choose the images that share a backbone pass.

    Args:
        sizes: (B, 2) width and height in input pixels.
        by_orientation: Whether all landscape images share one pass, and all portrait images
            another, as in SGB's training. Otherwise only images of one padded size share a pass,
            so that no image's result depends on its batch.

    Returns:
        The ascending image indices of each pass.
    """
    keys = sizes[:, :1] < sizes[:, 1:] if by_orientation else compute_padded_sizes(sizes)
    distinct, inverse = np.unique(keys, axis=0, return_inverse=True)
    return [np.flatnonzero(inverse == group).tolist() for group in range(len(distinct))]


@dataclass(frozen=True)
class ResizePreprocessor:
    """Decodes, resizes and flips images, and maps their boxes to input pixels.

    Attributes:
        shape: Gives the lengths of the short and the long side.
    """

    shape: DetectorShape
    reads_files = True

    def __call__(self, graphs: SceneGraphs, is_flipped: Array) -> PreprocessedInputs:
        """Preprocess B images, given their (B,) flip flags."""
        images, scales = zip(
            *map_images(partial(self._read_image, is_flipped), graphs), strict=True
        )
        sizes = np.array([image.shape[1::-1] for image in images], np.float32)
        transform = ResizeTransform(sizes, np.array(scales, np.float32), is_flipped)
        return PreprocessedInputs(transform.map_to_input(graphs), sizes, [*images], transform)

    def _read_image(
        self, is_flipped: Array, graphs: SceneGraphs, index: int
    ) -> tuple[Array, tuple[float, float]]:
        """Return (H, W, 3) uint8 pixels, and the input pixels per original pixel in x and y."""
        image, original_size = open_image(graphs, index)
        size = compute_input_size(*image.size, self.shape.short_side, self.shape.long_side)
        # SGB's weights were trained with Pillow's 8-bit bilinear filter, and parity requires it.
        image = image.resize(size, Image.Resampling.BILINEAR)
        if is_flipped[index]:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return np.array(image), (size[0] / original_size[0], size[1] / original_size[1])
