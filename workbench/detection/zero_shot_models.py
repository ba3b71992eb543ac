"""One adapter for each family of transformers zero-shot detectors.

An adapter maps a batch of images to class indices, and never decodes tokens to text.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from workbench.common.devices import autocast, cast_weights
from workbench.common.errors import WorkbenchError, format_list
from workbench.common.hub import PretrainedModel
from workbench.common.transfers import copy_to_device

PROMPTS_PER_PASS = 40  # for detectors that read the class names together with the image


class Candidates(NamedTuple):
    """Q candidate boxes for each of B images, on the device."""

    boxes: Tensor  # (B, Q, 4) center x, center y, width, height, as fractions of `get_box_scale`
    scores: Tensor  # (B, Q) probabilities
    labels: Tensor  # (B, Q) int64 indices into the prompts


class ZeroShotModel:
    """A detector that is prompted with fixed class names.

    Args:
        processor: The model's transformers processor.
        network: The model, on its device.
        dtype: The autocast dtype of the network.
        prompts: The class names, without the background.
    """

    def __init__(
        self, processor: Any, network: Any, dtype: torch.dtype, prompts: Sequence[str]
    ) -> None:
        self.processor, self.network, self.dtype, self.prompts = processor, network, dtype, prompts
        self.device = next(network.parameters()).device
        self.encoded_prompts = self.encode_prompts()

    def preprocess_image(self, image: Image.Image) -> Tensor:
        """Return the (3, H, W) input of the network, on the host."""
        return self.processor.image_processor(image, return_tensors="pt")["pixel_values"][0]

    def get_box_scale(self, image: Image.Image) -> tuple[int, int]:
        """Return the width and height, in pixels of `image`, that predicted boxes refer to."""
        return image.size

    def encode_prompts(self) -> Any:
        """Do the work on the class names that does not depend on the image."""
        raise NotImplementedError

    def predict_candidates(self, pixel_values: Tensor) -> Iterator[Candidates]:
        """Yield the candidates of each group of prompts, for (B, 3, H, W) device inputs."""
        raise NotImplementedError


class OwlModel(ZeroShotModel):
    """OWL-ViT, which encodes the prompts apart from the image, and so only once."""

    def encode_prompts(self) -> Tensor:
        """Return the (1, K, D) normalized text embeddings of the K prompts."""
        sentences = [f"a photo of a {prompt}" for prompt in self.prompts]
        tokenizer = self.processor.tokenizer
        tokens = tokenizer(sentences, padding=True, truncation=True, return_tensors="pt")
        dual_encoder = getattr(self.network, self.network.config.model_type)
        with autocast(self.dtype, self.device):
            pooled = dual_encoder.text_model(**tokens.to(self.device)).pooler_output
            return F.normalize(dual_encoder.text_projection(pooled).float(), dim=1)[None]

    def predict_candidates(self, pixel_values: Tensor) -> Iterator[Candidates]:
        """Yield one box per image patch, with its best prompt."""
        with autocast(self.dtype, self.device):
            grid = self.network.image_embedder(pixel_values)[0].float()
        patches = grid.flatten(1, 2)
        logits, labels = self.network.class_predictor(patches, self.encoded_prompts)[0].max(2)
        yield Candidates(self.network.box_predictor(patches, grid), logits.sigmoid(), labels)


class Owlv2Model(OwlModel):
    """OWLv2, whose processor pads each image to a square."""

    def get_box_scale(self, image: Image.Image) -> tuple[int, int]:
        """Return the size of the padded square."""
        return max(image.size), max(image.size)


class Caption(NamedTuple):
    """K consecutive class names as one text of T tokens, on the device."""

    first_label: int
    tokens: dict[str, Tensor]  # (1, T) each
    span_weights: Tensor  # (T, K): each column averages over the tokens of one name


class GroundingDinoModel(ZeroShotModel):
    """Grounding DINO, which scores each token. A class scores the mean over its name's tokens."""

    def encode_prompts(self) -> list[Caption]:
        """Tokenize the prompts as captions that fit the model's text length."""
        # The model treats "." and "?" as the end of a name.
        names = [re.sub(r"[.?]", " ", prompt).strip() for prompt in self.prompts]
        tokenizer, max_tokens = self.processor.tokenizer, self.network.config.max_text_len
        token_budget = max_tokens - tokenizer.num_special_tokens_to_add()
        starts, token_count = [0], 0
        for index, name in enumerate(names):
            if (length := len(tokenizer.tokenize(f"{name}."))) > token_budget:
                raise WorkbenchError(
                    f"The class name {name!r} exceeds the detector's max_text_len={max_tokens}."
                )
            if token_count + length > token_budget or index - starts[-1] == PROMPTS_PER_PASS:
                starts.append(index)
                token_count = 0
            token_count += length
        ends = [*starts[1:], len(names)]
        return [self._encode_caption(x, names[x:end]) for x, end in zip(starts, ends, strict=True)]

    def _encode_caption(self, first_label: int, names: Sequence[str]) -> Caption:
        tokens = self.processor.tokenizer(
            " ".join(f"{name}." for name in names),
            return_offsets_mapping=True,
            return_token_type_ids=True,
            return_tensors="pt",
        )
        token_starts, token_ends = tokens.pop("offset_mapping")[0].split(1, dim=1)
        lengths = torch.tensor([len(name) for name in names])
        name_ends = (lengths + len(". ")).cumsum(0) - len(". ")
        in_span = (token_ends > name_ends - lengths) & (token_starts < name_ends)
        weights = in_span / in_span.sum(0).clamp(min=1)
        return Caption(first_label, dict(tokens.to(self.device)), weights.to(self.device))

    def predict_candidates(self, pixel_values: Tensor) -> Iterator[Candidates]:
        """Yield one box per decoder query and caption, with its best class."""
        for first_label, tokens, span_weights in self.encoded_prompts:
            text_inputs = {name: x.repeat(len(pixel_values), 1) for name, x in tokens.items()}
            with autocast(self.dtype, self.device):
                outputs = self.network(pixel_values=pixel_values, **text_inputs)
            token_scores = outputs.logits[..., : len(span_weights)].float().sigmoid()
            scores, labels = (token_scores @ span_weights).max(2)
            yield Candidates(outputs.pred_boxes, scores, labels + first_label)


class OmDetTurboModel(ZeroShotModel):
    """OmDet-Turbo. As in its processor, the candidates are the Q best (query, class) pairs."""

    def encode_prompts(self) -> dict[int, dict[str, Tensor]]:
        """Return the text inputs of each group of prompts, by its first prompt index."""
        text_inputs, blank = {}, Image.new("RGB", (32, 32))  # the processor requires an image
        for start in range(0, len(self.prompts), PROMPTS_PER_PASS):
            names = [*self.prompts[start : start + PROMPTS_PER_PASS]]
            inputs = self.processor(images=blank, text=[names], return_tensors="pt")
            text_inputs[start] = {k: x for k, x in inputs.items() if not k.startswith("pixel_")}
        return text_inputs

    def predict_candidates(self, pixel_values: Tensor) -> Iterator[Candidates]:
        """Yield the best (query, class) pairs of each group of prompts."""
        for first_label, tokens in self.encoded_prompts.items():
            text_inputs = {
                name: copy_to_device(torch.cat([x] * len(pixel_values)), pixel_values.device)
                for name, x in tokens.items()
            }
            with autocast(self.dtype, self.device):
                outputs = self.network(pixel_values=pixel_values, **text_inputs)
            _, query_count, class_count = outputs.decoder_class_logits.shape
            logits, indices = outputs.decoder_class_logits.float().flatten(1).topk(query_count)
            boxes = outputs.decoder_coord_logits.take_along_dim(
                indices[..., None] // class_count, 1
            )
            yield Candidates(boxes, logits.sigmoid(), indices % class_count + first_label)


ADAPTERS: dict[str, type[ZeroShotModel]] = {
    "owlvit": OwlModel,
    "owlv2": Owlv2Model,
    "grounding-dino": GroundingDinoModel,
    "mm-grounding-dino": GroundingDinoModel,
    "omdet-turbo": OmDetTurboModel,
}


class QuickGelu(torch.nn.Module):
    """x * sigmoid(1.702 x) in place: allocating its three tensors takes an eighth of the time."""

    def forward(self, features: Tensor) -> Tensor:
        """Apply the activation, overwriting `features`."""
        return F.silu(features.mul_(1.702), inplace=True).div_(1.702)


@lru_cache(1)
def _load_network(
    model: PretrainedModel, dtype: torch.dtype, device: torch.device
) -> tuple[Any, Any]:
    with torch.random.fork_rng([]):
        network = model.load_transformers_class("AutoModelForZeroShotObjectDetection")
    cast_weights(network.base_model, dtype)
    for layer in [*network.modules()] if dtype == torch.float32 else ():
        if type(getattr(layer, "activation_fn", None)).__name__ == "QuickGELUActivation":
            layer.activation_fn = QuickGelu()
    return model.load_transformers_class("AutoProcessor"), network.to(device)


@lru_cache(1)
def load_zero_shot_model(
    model: PretrainedModel, dtype: torch.dtype, device: torch.device, prompts: tuple[str, ...]
) -> ZeroShotModel:
    """Load a detector and encode its prompts. The process keeps the latest one."""
    processor, network = _load_network(model, dtype, device)
    if (model_type := network.config.model_type) not in ADAPTERS:
        raise WorkbenchError(
            f"open_vocabulary={model.name!r} has model_type={model_type!r}. "
            f"The supported types are {format_list(ADAPTERS)}."
        )
    with torch.inference_mode():
        return ADAPTERS[model_type](processor, network, dtype, prompts)
