"""Frozen backbones, which turn each image into one (channels, height, width) feature map."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from workbench.common.devices import autocast
from workbench.common.errors import WorkbenchError
from workbench.common.hub import PretrainedModel, convert_loading_errors

PIXELS_BACKBONE = "pixels"  # the name of the backbone that needs no download
PROBE_SIZE = 448, 336  # of the blank image that tests a backbone
INPUT_AREA = 448 * 336  # in pixels, to which images are resized
Resize = Callable[[Image.Image], Tensor]


class Backbone(NamedTuple):
    """A backbone on one device.

    Attributes:
        resize_image: Converts an RGB image to (H, W, 3) uint8 pixels, on the host.
        compute_maps: Converts (B, H, W, 3) uint8 pixels on the device to (B, C, h, w) maps.
        channel_count: C.
        cell_count: h * w for a 4:3 image. Other aspect ratios give about the same number.
    """

    resize_image: Resize
    compute_maps: Callable[[Tensor], Tensor]
    channel_count: int
    cell_count: int


def load_backbone(model: PretrainedModel | None, device: torch.device) -> Backbone:
    """Load a backbone and test it on one image, leaving the random state unchanged.

    Args:
        model: A "timm/..." repository or a transformers backbone; None for the "pixels" backbone.
        device: The device of the network.

    Raises:
        WorkbenchError: If the model cannot be loaded, or gives no spatial feature map.
    """
    if model is None:
        resize_image = partial(_resize_to_area, area=160 * 120, multiple=2)
        return Backbone(resize_image, compute_color_and_edge_maps, 67, 80 * 60)
    is_timm = model.name.startswith("timm/") and not model.is_local
    with convert_loading_errors(model.name), torch.random.fork_rng([]):
        if is_timm:
            return _load_timm_backbone(model, device)
        return _load_transformers_backbone(model, device)


def _load_timm_backbone(model: PretrainedModel, device: torch.device) -> Backbone:
    import timm

    location = f"hf-hub:{model.name}@{model.revision}"
    network: Any = timm.create_model(location, pretrained=True, features_only=True)
    network.eval().to(device)
    config = timm.data.resolve_model_data_config(network)
    resize_image: Resize = partial(_resize_to_area, area=INPUT_AREA, multiple=32)
    if network.pretrained_cfg.get("fixed_input_size"):
        resize_image = partial(_resize_to_size, size=config["input_size"][:0:-1])
    channel_axis = 3 if getattr(network, "output_fmt", None) == "NHWC" else 1
    return _build_backbone(
        model.name,
        lambda inputs: network(inputs)[-1].movedim(channel_axis, 1),
        resize_image,
        (config["mean"], config["std"]),
        network.feature_info.channels()[-1],
        device,
    )


def _load_transformers_backbone(model: PretrainedModel, device: torch.device) -> Backbone:
    from transformers import MODEL_FOR_BACKBONE_MAPPING

    # AutoBackbone queries the hub for every name, and so fails offline and for a directory.
    config = model.load_transformers_class("AutoConfig")
    if type(config) not in MODEL_FOR_BACKBONE_MAPPING:
        raise WorkbenchError(
            f"backbone={model.name!r} is not supported: transformers has no backbone class for "
            f"model_type={config.model_type!r}."
        )
    backbone_class: Any = MODEL_FOR_BACKBONE_MAPPING[type(config)]
    network = model.load_transformers_class(backbone_class.__name__).eval().to(device)
    processor = model.load_transformers_class("AutoImageProcessor")
    patch_size = getattr(network.config, "patch_size", 32)
    return _build_backbone(
        model.name,
        lambda inputs: network(inputs).feature_maps[-1],
        partial(_resize_to_area, area=INPUT_AREA, multiple=patch_size),
        (processor.image_mean, processor.image_std),
        network.channels[-1],
        device,
    )


def _build_backbone(
    name: str,
    run_network: Callable[[Tensor], Tensor],
    resize_image: Resize,
    normalization: tuple[Sequence[float], Sequence[float]],
    channel_count: int,
    device: torch.device,
) -> Backbone:
    mean, deviation = torch.tensor(normalization, device=device)

    def compute_maps(pixels: Tensor) -> Tensor:
        return run_network(((pixels / 255 - mean) / deviation).permute(0, 3, 1, 2))

    with torch.inference_mode(), autocast(torch.float32, device):
        maps = compute_maps(resize_image(Image.new("RGB", PROBE_SIZE))[None].to(device))
    if maps.ndim != 4 or maps.shape[1] != channel_count:
        raise WorkbenchError(
            f"backbone={name!r} is not supported: its output has the shape {tuple(maps.shape)}, "
            f"and a feature map of the shape (1, {channel_count}, height, width) is required."
        )
    return Backbone(resize_image, compute_maps, channel_count, maps[0, 0].numel())


def _resize_to_area(image: Image.Image, area: int, multiple: int) -> Tensor:
    """Resize to about `area` pixels, with sides that are multiples of `multiple`."""
    scale = (area / image.width / image.height) ** 0.5
    width, height = (multiple * max(1, round(side * scale / multiple)) for side in image.size)
    return _resize_to_size(image, (width, height))


def _resize_to_size(image: Image.Image, size: tuple[int, int]) -> Tensor:
    return torch.from_numpy(np.array(image.resize(size, Image.Resampling.BICUBIC)))


def compute_color_and_edge_maps(pixels: Tensor) -> Tensor:
    """Compute each 2 x 2 cell's 64-color histogram, and its edge strength in three directions.

    Args:
        pixels: (B, H, W, 3) uint8 RGB, with even H and W.

    Returns:
        (B, 67, H / 2, W / 2) float32.
    """
    red, green, blue = (pixels.long() // 64).unbind(3)
    cell_colors = F.pixel_unshuffle((16 * red + 4 * green + blue)[:, None], 2)
    gray = pixels.sum(3) / 255
    edges = [(gray - gray.roll(shift, (1, 2))).abs() for shift in ((0, 1), (1, 0), (1, 1))]
    histograms = gray.new_zeros(len(pixels), 64, *cell_colors.shape[2:])
    histograms.scatter_add_(1, cell_colors, gray.new_full(cell_colors.shape, 0.25))
    return torch.cat([histograms, F.avg_pool2d(torch.stack(edges, 1), 2)], 1)
