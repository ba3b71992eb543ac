"""The input transform of Pixels2Graphs, which centers each image on a black square."""

from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from workbench.batching.batch import Batch, PreprocessedInputs
from workbench.batching.loader import map_images
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs, open_image

MAX_CACHE_BYTES = 1 << 30  # of letterboxed images
# (side, side, 3) uint8 pixels, and (3, 2) float32 scale, offset and original size.
LetterboxedImage = tuple[Array, Array]


class Jitter(NamedTuple):
    """The random crop that augments a letterboxed image.

    Attributes:
        max_shift: The crop's maximum shift, as a fraction of the input side.
        log2_scale_range: The range of log2(crop side / input side).
    """

    max_shift: float
    log2_scale_range: tuple[float, float]


class Letterbox(NamedTuple):
    """B square images on the device, and the mapping input = original * scale + offset.

    Attributes:
        pixels: (B, 3, side, side) float32 RGB in [0, 1].
        scale: (B, 2) for x and y. That of x is negative in a flipped image.
        offset: (B, 2) in input pixels.
        original_sizes: (B, 2) width and height in original pixels.
    """

    pixels: Tensor
    scale: Tensor
    offset: Tensor
    original_sizes: Tensor

    @classmethod
    def from_batch(cls, batch: Batch) -> "Letterbox":
        """Stack the images of a batch from `LetterboxPreprocessor`, in channels-last layout."""
        assert batch.images is not None
        pixels = torch.stack([image.permute(1, 2, 0) for image in batch.images])
        return cls(pixels.permute(0, 3, 1, 2) / 255, *batch.cached_features["letterbox"].unbind(1))

    def map_to_input(self, boxes: Tensor, image_indices: Tensor) -> Tensor:
        """Convert (N, 4) boxes of the (N,) images from original pixels to input pixels."""
        return _transform_boxes(boxes, self.scale[image_indices], self.offset[image_indices])

    def map_to_original(self, boxes: Tensor, image_indices: Tensor) -> Tensor:
        """Convert (N, 4) boxes of the (N,) images to original pixels, clipped to the image."""
        scale, offset = self.scale[image_indices], self.offset[image_indices]
        boxes = _transform_boxes(boxes, 1 / scale, -offset / scale)
        return boxes.minimum(self.original_sizes[image_indices].repeat(1, 2) - 1).clamp(min=0)

    def apply_jitter(self, jitter: Jitter) -> "Letterbox":
        """Return a random crop of each image, resampled to the same size."""
        crop_sizes = 2 ** torch.empty_like(self.scale[:, :1]).uniform_(*jitter.log2_scale_range)
        shifts = torch.empty_like(self.scale).uniform_(-jitter.max_shift, jitter.max_shift)
        side = self.pixels.shape[3]
        # In the coordinates of `grid_sample`, an image spans -1 to 1.
        pixel_centers = (2 * torch.arange(side, device=shifts.device) + 1) / side - 1
        x = crop_sizes * pixel_centers + 2 * shifts[:, :1]
        y = crop_sizes * pixel_centers + 2 * shifts[:, 1:]
        grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), 3)
        pixels = F.grid_sample(self.pixels, grid, align_corners=False)
        offset = (self.offset - side * (0.5 + shifts)) / crop_sizes + side / 2
        return Letterbox(pixels, self.scale / crop_sizes, offset, self.original_sizes)


def _transform_boxes(boxes: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    """Transform the edges of boxes. Corners are inclusive, so the far edge is at x2 + 1, y2 + 1."""
    starts = boxes[:, :2] * scale + offset
    ends = (boxes[:, 2:] + 1) * scale + offset
    return torch.cat([starts.minimum(ends), starts.maximum(ends) - 1], 1)


class LetterboxPreprocessor:
    """Centers each image on a black square. The boxes stay in original pixels.

    Args:
        side: The side of the square, in pixels.
        max_bytes: The size of the in-memory cache, which keeps the first squares that fit.
    """

    reads_files = True

    def __init__(self, side: int, max_bytes: int = MAX_CACHE_BYTES) -> None:
        self.side = side
        self.capacity = max_bytes // (3 * side**2)
        self.cached_images: dict[object, LetterboxedImage] = {}

    def __call__(self, graphs: SceneGraphs, is_flipped: Array) -> PreprocessedInputs:
        """Preprocess B images, given their (B,) flip flags.

        Returns:
            Inputs whose cached feature "letterbox" is (B, 3, 2) float32: each image's scale,
            offset and original size, as in `Letterbox`.
        """
        keys, squares = zip(*map_images(self._load_square, graphs), strict=True)
        # The cache is updated here, because the decoder threads would race.
        for key, square in zip(keys, squares, strict=True):
            if len(self.cached_images) < self.capacity:
                self.cached_images[key] = square
        pixels, letterbox = map(np.stack, zip(*squares, strict=True))
        pixels[is_flipped] = pixels[is_flipped, :, ::-1]
        letterbox[is_flipped, 0, 0] *= -1
        letterbox[is_flipped, 1, 0] = self.side - letterbox[is_flipped, 1, 0]
        sizes = np.full((len(graphs), 2), self.side, np.float32)
        return PreprocessedInputs(graphs.boxes, sizes, [*pixels], None, {"letterbox": letterbox})

    def _load_square(self, graphs: SceneGraphs, index: int) -> tuple[object, LetterboxedImage]:
        """Return the cache key of one image, and its cached or newly letterboxed pixels."""
        lazy_image = graphs.images[index]
        key = (lazy_image and lazy_image.compute_signature(), *graphs.sizes[index].tolist())
        if key in self.cached_images:
            return key, self.cached_images[key]
        image, original_size = open_image(graphs, index)
        width = max(1, round(self.side * image.width / max(image.size)))
        height = max(1, round(self.side * image.height / max(image.size)))
        offset = (self.side - width) // 2, (self.side - height) // 2
        square = Image.new("RGB", (self.side, self.side))
        square.paste(image.resize((width, height), Image.Resampling.BILINEAR), offset)
        scale = width / original_size[0], height / original_size[1]
        return key, (np.asarray(square), np.array([scale, offset, original_size], np.float32))
