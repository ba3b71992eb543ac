"""The patch tokens of a SigLIP image encoder, computed once per image and cached.

SigLIP embeds an image with an attention head that has one learned query. Restricting that
attention to the patches of a box embeds the box. The cache holds each patch's attention value and
logits, so that one pass of the encoder serves any boxes.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import get_worker_info

from workbench.batching.loader import map_images
from workbench.common.cache import ArrayCache, CacheEntry
from workbench.common.devices import CPU, autocast
from workbench.common.errors import WorkbenchError
from workbench.common.fingerprints import compute_fingerprint
from workbench.common.hub import PretrainedModel, resolve_model
from workbench.common.ragged import Array
from workbench.common.transfers import copy_to_device
from workbench.data.graphs import SceneGraphs, open_image

CUDA_BATCH_SIZE = 64  # images per encoder pass; a CPU is fastest with one


class TokenEncoder(nn.Module):
    """A SigLIP image encoder that stops inside its attention head.

    Raises:
        WorkbenchError: If `model` is not a SigLIP model.
    """

    def __init__(self, model: PretrainedModel) -> None:
        super().__init__()
        model_type = model.load_transformers_class("AutoConfig").model_type
        if model_type not in ("siglip", "siglip_vision_model"):
            raise WorkbenchError(
                f"features='vision_language' requires a SigLIP backbone; backbone={model.name!r} "
                f"has model_type={model_type!r}. Use it with features='frozen'."
            )
        with torch.random.fork_rng([]):
            self.network: Any = model.load_transformers_class("SiglipVisionModel").eval()
        self.network.use_head = False

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Encode (B, side, side, 3) uint8 RGB images as T patches each, in row-major order.

        Returns:
            The (B, T, C) attention values and the (B, T, heads) attention logits.
        """
        inputs = (pixels / 127.5 - 1).permute(0, 3, 1, 2)
        states = self.network(inputs, interpolate_pos_encoding=True).last_hidden_state
        attention = self.network.head.attention
        query_weight, key_weight, value_weight = attention.in_proj_weight.chunk(3)
        query_bias, _, value_bias = attention.in_proj_bias.chunk(3)
        query = query_weight @ self.network.head.probe.flatten() + query_bias
        # The key's bias adds the same number to each patch's logit, which the softmax removes.
        logit_weight = (query[:, None] * key_weight).unflatten(0, (attention.num_heads, -1)).sum(1)
        logits = states @ logit_weight.T / attention.head_dim**0.5
        return states @ value_weight.T + value_bias, logits - logits.amax(1, keepdim=True)


class TokenCache:
    """Patch tokens, keyed by the encoder's revision, the input size and each image's content.

    Args:
        backbone: The value of the `backbone` setting.
        input_side: The side of the square to which images are resized, in pixels.
        revision: The backbone's revision, if a run has stored one.
        device: The device that runs the encoder.
    """

    def __init__(
        self,
        backbone: str,
        input_side: int,
        revision: str | None = None,
        device: torch.device = CPU,
    ) -> None:
        self.name = backbone
        self.input_side = input_side
        self.device = device
        self._revision = revision

    def __getstate__(self) -> dict[str, object]:
        """Pickle the cache without its encoder, which is loaded again when required."""
        return {name: value for name, value in vars(self).items() if name != "_encoder"}

    def fill_entries(self, graphs: SceneGraphs) -> None:
        """Store the tokens of all images, or raise before starting if the disk is too small."""
        self._cache.store_missing_entries(
            self._compute_keys(graphs),
            lambda indices: self._encode_images(graphs[indices]),
            lambda indices: len(indices) * self._estimate_entry_bytes(),
        )

    def read_tokens(self, graphs: SceneGraphs) -> dict[str, Array]:
        """Return the arrays of B >= 1 images, computing those that are not stored.

        Returns:
            The float16 "values" (B, T, C) and "logits" (B, T, heads) of `TokenEncoder`, and the
            (B, 2) "file_size": each decoded image's width and height.
        """
        entries = self._cache.read_entries(
            self._compute_keys(graphs), lambda indices: self._encode_images(graphs[indices])
        )
        return {name: np.stack([entry[name] for entry in entries]) for name in entries[0]}

    def measure_channel_count(self, image: SceneGraphs) -> int:
        """Return the channel count of one image's features, which loads no cached backbone."""
        self.fill_entries(image)
        return self.read_tokens(image)["values"].shape[-1]

    @cached_property
    def _model(self) -> PretrainedModel:
        return resolve_model(self.name, self._revision)

    @cached_property
    def _cache(self) -> ArrayCache:
        return ArrayCache("tokens", self._model.cache_key, self.input_side)

    @cached_property
    def _encoder(self) -> TokenEncoder:
        return TokenEncoder(self._model).to(self.device)

    def _compute_keys(self, graphs: SceneGraphs) -> list[str]:
        return [*map(compute_fingerprint, graphs.image_signatures)]

    def _estimate_entry_bytes(self) -> int:
        config = self._encoder.network.config
        token_count = (self.input_side // config.patch_size) ** 2
        token_width = config.hidden_size + config.num_attention_heads
        return token_count * token_width * torch.float16.itemsize

    def _encode_images(self, graphs: SceneGraphs) -> Iterator[CacheEntry]:
        if get_worker_info() is not None:  # the main process then loads the batch itself
            raise WorkbenchError("A data loader worker cannot run the backbone.")
        # The patch embedding would drop the pixels beyond a multiple of the patch size.
        side = self.input_side - self.input_side % self._encoder.network.config.patch_size

        def read_image(batch: SceneGraphs, index: int) -> tuple[Array, Array]:
            image, _ = open_image(batch, index)
            resized = image.resize((side, side), Image.Resampling.BICUBIC)
            return np.array(resized), np.array(image.size, np.float32)

        batch_size = CUDA_BATCH_SIZE if self.device.type == "cuda" else 1
        for batch in graphs.split_into_batches(batch_size):
            images, file_sizes = zip(*map_images(read_image, batch), strict=True)
            pixels = copy_to_device(np.stack(images), self.device)
            with torch.inference_mode(), autocast(torch.float32, self.device):
                values, logits = (tensor.half().cpu().numpy() for tensor in self._encoder(pixels))
            if not np.isfinite(values).all():
                raise WorkbenchError(
                    f"backbone={self.name!r} gives features that are not finite in float16."
                )
            for index, file_size in enumerate(file_sizes):
                yield {"values": values[index], "logits": logits[index], "file_size": file_size}
