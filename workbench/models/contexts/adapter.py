"""The context encoder that wraps a module from `register_context`.

Interventions happen outside the user's module, which therefore needs no code for them.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from workbench.common.devices import Float32Linear
from workbench.common.errors import WorkbenchError
from workbench.common.registry import UserComponent, check_parameters, check_returned_tensor
from workbench.common.settings import Settings
from workbench.features.base import ObjectFeatures, PaddedGrid
from workbench.models.contexts.base import RecurrentContextEncoder
from workbench.models.frequency_prior import FrequencyPrior
from workbench.models.label_decoding import decode_labels, select_foreground_labels


class PaddedStructure(NamedTuple):
    """The padding of the images that have a box.

    Attributes:
        grid: The slot of each box.
        is_present: (images, slots) bool; false for padding.
    """

    grid: PaddedGrid
    is_present: Tensor


class RegisteredEncoder(nn.Module):
    """Builds the user's module, pads its input and validates its output.

    Args:
        component: The registered context.
        input_width: The width of a box's input.
        output_width: The width of its output.

    Raises:
        WorkbenchError: If the result is not a module whose `forward` takes (boxes, present).
    """

    def __init__(self, component: UserComponent, input_width: int, output_width: int) -> None:
        super().__init__()
        self.description = str(component)
        self.input_width = input_width
        self.output_width = output_width
        self.module = component.bind_implementation()(input_width, output_width)
        if not isinstance(self.module, nn.Module):
            type_name = type(self.module).__name__
            raise WorkbenchError(f"{component} must build a torch.nn.Module; got {type_name}.")
        check_parameters(f"{component}, in its forward,", self.module.forward, ("boxes", "present"))
        self.register_state_dict_post_hook(_clone_shared_tensors)

    def forward(self, inputs: Tensor, structure: PaddedStructure) -> Tensor:
        """Map (N, input_width) inputs to (N, output_width) float32 states."""
        if not inputs.shape[0]:  # `len` would fix the box count of an exported graph
            return inputs.new_zeros(0, self.output_width)
        states = self._call_module(structure.grid.pad(inputs), structure.is_present)
        return structure.grid.unpad(states)

    def _call_module(self, boxes: Tensor, is_present: Tensor) -> Tensor:
        image_count, slot_count = is_present.shape
        shape = {"images": image_count, "slots": slot_count, "outputs": self.output_width}
        states = self.module(boxes, is_present.clone())
        return check_returned_tensor(self.description, states, shape)

    @torch.no_grad()
    def check_batch_independence(self) -> None:
        """Switch to evaluation mode, and check that an image's states do not depend on its batch.

        Otherwise scores would depend on the batch, and an effect would subtract noise.

        Raises:
            WorkbenchError: If padding, another image or randomness changes the states.
        """
        self.eval()
        boxes = torch.randn(2, 5, self.input_width)
        is_present = torch.arange(5) < torch.tensor([[2], [5]])
        single = self._call_module(boxes[:1, :2].clone(), is_present[:1, :2])
        batched = self._call_module(boxes * is_present[..., None], is_present)[:1, :2]
        if not torch.allclose(single, batched, rtol=1e-3, atol=1e-3):
            raise WorkbenchError(
                f"{self.description} returns different states for an image in a batch and alone. "
                "It must ignore the slots that are not `present`, process each image independently "
                "(batch_first=True), and return finite, deterministic values in eval mode."
            )


def _clone_shared_tensors(
    module: nn.Module, state: dict[str, Tensor], prefix: str, metadata: object
) -> None:
    """Copy tied weights in a state dict, because safetensors rejects tensors that share memory."""
    # The first name of each storage keeps the module's tensor, so that writing to it has an effect.
    first_names: dict[int, str] = {}
    for name in [name for name in state if name.startswith(prefix)]:
        address = state[name].untyped_storage().data_ptr()
        if first_names.setdefault(address, name) != name:
            state[name] = state[name].clone()


class LinearDecoder(nn.Module):
    """A label decoder that classifies each box independently."""

    def __init__(self, input_width: int, class_count: int) -> None:
        super().__init__()
        self.classifier = Float32Linear(input_width, class_count)

    def forward(
        self,
        inputs: Tensor,
        logit_offsets: Tensor,
        structure: PaddedStructure,
        objects: ObjectFeatures,
    ) -> tuple[Tensor, Tensor]:
        """Map (N, input_width) inputs and (N, C) offsets to (N, C) logits and (N,) labels."""
        logits = self.classifier(inputs) + logit_offsets
        if self.training:  # teacher forcing, as in MOTIFS
            predicted_labels = select_foreground_labels(logits)
            return logits, objects.labels.where(objects.labels > 0, predicted_labels)
        return logits, decode_labels(objects, logits)


class RegisteredContext(RecurrentContextEncoder):
    """MOTIFS with the module of `component` instead of each BiLSTM, and a linear label decoder."""

    def __init__(
        self, component: UserComponent, settings: Settings, feature_width: int, class_count: int
    ) -> None:
        super().__init__(settings, feature_width, class_count)
        self.component = component
        self.hidden_width = settings.hidden_width
        self.object_encoder = RegisteredEncoder(component, self.input_width, self.hidden_width)
        self.decoder = LinearDecoder(self.decoder_width, class_count)
        self.edge_encoder = RegisteredEncoder(component, self.edge_width, self.hidden_width)

    def build_structure(self, objects: ObjectFeatures) -> PaddedStructure:
        """Pad the images that have a box. A mean or a softmax over an empty image would be NaN."""
        has_boxes = objects.graphs.box_counts > 0
        grid = objects.grid
        if not has_boxes.all():
            new_indices = np.cumsum(has_boxes) - 1
            image_indices = objects.upload_array(new_indices[objects.graphs.box_image_indices])
            shape = int(has_boxes.sum()), grid.shape[1]
            grid = PaddedGrid(image_indices, grid.slot_indices, shape)
        is_present = grid.pad(torch.ones_like(grid.image_indices, dtype=torch.bool), fill=False)
        return PaddedStructure(grid, is_present)

    def initialize_parameters(self, prior: FrequencyPrior, word_vectors: Tensor | None) -> None:
        """Also check batch independence on a new encoder, without changing the random state."""
        super().initialize_parameters(prior, word_vectors)
        with torch.random.fork_rng([]):
            encoder = RegisteredEncoder(self.component, self.input_width, self.hidden_width)
            encoder.check_batch_independence()

    def list_label_embeddings(self) -> list[nn.Embedding]:
        """Omit the embeddings of the user's module, which need not represent labels."""
        return [self.input_embedding, self.edge_embedding]
