"""The slot heads of Pixels2Graphs. Objects or relations that share a cell take different slots.

In the shapes, K counts cells, S the slots of a cell, and M the items (objects or relations).
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from workbench.common.ragged import Array
from workbench.features.hourglass import HourglassOutput
from workbench.models.px2graph.anchors import unravel_cells

OBJECT_HEATMAP, RELATION_HEATMAP = 0, 1  # indices into `HourglassOutput.heatmaps`
TAG_WIDTH = 8
TOP_CELL_COUNT = 200  # per image, whose slots are evaluated in inference
MASKED_LOGIT = -1e4  # its probability is 0

SlotOutputs = dict[str, Tensor]  # (K, S, width) by head name


class SlotAssignment(NamedTuple):
    """The slot outputs of K cells, and the slot of each of M items.

    Attributes:
        cells: (K,) cell indices, as `anchors` defines them.
        outputs: The outputs of all slots of those cells.
        cell_indices: (M,) index into `cells`.
        slot_indices: (M,) slot within that cell.
        is_matched: (M,) bool, whether the item has its slot exclusively. An item that is outside
            the input, or whose cell has no free slot, shares its best slot.
    """

    cells: Tensor
    outputs: SlotOutputs
    cell_indices: Tensor
    slot_indices: Tensor
    is_matched: Tensor

    def gather_output(self, name: str) -> Tensor:
        """Return the (M, width) output of the head `name` for each item."""
        return self.outputs[name][self.cell_indices, self.slot_indices]

    @property
    def assigned_cells(self) -> Tensor:
        """The (M,) cell of each item."""
        return self.cells[self.cell_indices]

    def select_items(self, selection: Tensor) -> Self:
        """Return the assignment of the items that a mask or an index tensor selects."""
        return self._replace(
            cell_indices=self.cell_indices[selection],
            slot_indices=self.slot_indices[selection],
            is_matched=self.is_matched[selection],
        )


def add_background_column(logits: Tensor) -> Tensor:
    """Prepend a masked column 0 for the background class, which the slot heads do not have."""
    return F.pad(logits, (1, 0), value=MASKED_LOGIT)


def solve_slot_assignment(affinity: Array, cell_indices: Array) -> Array:
    """Match the items of each cell to its slots with the Hungarian algorithm.

    Args:
        affinity: (M, S) values, whose total is maximized in each cell.
        cell_indices: (M,) cell of each item.

    Returns:
        (M,) slot of each item; -1 if its cell has no free slot.
    """
    from scipy.optimize import linear_sum_assignment  # takes half a second to import

    slot_indices = np.full(len(cell_indices), -1)
    affinity = np.nan_to_num(affinity)  # the losses report a divergence
    order = np.argsort(cell_indices, kind="stable")
    differences = np.diff(cell_indices[order])
    boundaries = np.flatnonzero(differences) + 1
    for items in np.split(order, boundaries):
        rows, columns = linear_sum_assignment(affinity[items], maximize=True)
        slot_indices[items[rows]] = columns
    return slot_indices


class SlotHead(nn.Module):
    """Linear, ReLU and Linear, with separate weights for each slot."""

    def __init__(
        self,
        input_width: int,
        hidden_width: int,
        slot_count: int,
        output_width: int,
        initial_bias: float,
    ) -> None:
        super().__init__()
        self.hidden = nn.Linear(input_width, slot_count * hidden_width)
        noise = torch.randn(slot_count, hidden_width, output_width)
        self.weight = nn.Parameter(noise * 0.1 / hidden_width**0.5)
        self.bias = nn.Parameter(torch.full((slot_count, 1, output_width), initial_bias))

    def forward(self, features: Tensor) -> Tensor:
        """Map (K, input_width) features to (K, S, output_width) float32 outputs."""
        hidden = self.hidden(features).relu().unflatten(1, self.weight.shape[:2]).transpose(0, 1)
        return torch.baddbmm(self.bias, hidden, self.weight).transpose(0, 1).float()


class SlotHeads(nn.Module):
    """The heads of all slots, which are evaluated only at requested cells.

    Args:
        input_width: The channel count of the feature map.
        hidden_width: The hidden width of each head.
        slot_count: S.
        output_widths: The width of each head by name, including "class". "score" is added.
        tag_position_scale: The factor by which a cell's column and row are added to each head
            whose name ends in "tag".
    """

    def __init__(
        self,
        input_width: int,
        hidden_width: int,
        slot_count: int,
        output_widths: dict[str, int],
        tag_position_scale: float,
    ) -> None:
        super().__init__()
        self.tag_position_scale = tag_position_scale
        # With sigmoids, initial class probabilities of 0.5 would dominate the first steps' loss.
        class_bias = -float(np.log(output_widths["class"]))
        self.heads = nn.ModuleDict()
        for name, width in ({"score": 1} | output_widths).items():
            bias = class_bias if name == "class" else 0.0
            self.heads[name] = SlotHead(input_width, hidden_width, slot_count, width, bias)

    def forward(self, maps: HourglassOutput, cells: Tensor) -> SlotOutputs:
        """Evaluate all heads at (K,) cells. The "class" logits have a background column."""
        features = maps.features.flatten(0, 2).index_select(0, cells)
        outputs = {name: head(features) for name, head in self.heads.items()}
        # With its cell's position added, a tag only has to learn the offset to its object.
        coordinates = unravel_cells(cells, maps.features.shape[1])
        positions = F.pad(coordinates * self.tag_position_scale, (0, TAG_WIDTH - 2))
        for name in self.heads:
            if name.endswith("tag"):
                outputs[name] = outputs[name] + positions[:, None]
        outputs["class"] = add_background_column(outputs["class"])
        return outputs

    def assign_slots(
        self,
        maps: HourglassOutput,
        cells: Tensor,
        compute_affinity: Callable[[SlotOutputs], Tensor],
        is_visible: Tensor,
    ) -> SlotAssignment:
        """Match M given items to the slots of their cells, on the host.

        Args:
            maps: The hourglass's output.
            cells: (M,) cell of each item.
            compute_affinity: Maps the (M, S, width) outputs at `cells` to (M, S) affinities.
            is_visible: (M,) bool. Only these items take part in the matching.
        """
        unique_cells, cell_indices = cells.unique(return_inverse=True)
        outputs = self(maps, unique_cells)
        with torch.no_grad():
            item_outputs = {name: output[cell_indices] for name, output in outputs.items()}
            affinity = compute_affinity(item_outputs)
        visible_slots = solve_slot_assignment(
            affinity[is_visible].cpu().numpy(), cell_indices[is_visible].cpu().numpy()
        )
        slot_indices = torch.full_like(cell_indices, -1)
        slot_indices[is_visible] = torch.from_numpy(visible_slots).to(slot_indices)
        is_matched = slot_indices >= 0
        slot_indices = slot_indices.where(is_matched, affinity.argmax(1))
        return SlotAssignment(unique_cells, outputs, cell_indices, slot_indices, is_matched)

    def propose_slots(
        self, maps: HourglassOutput, heatmap_index: int, heatmap_offset: float, threshold: float
    ) -> tuple[SlotAssignment, Tensor]:
        """Select the confident slots of each image's `TOP_CELL_COUNT` best cells.

        Args:
            maps: The hourglass's output.
            heatmap_index: `OBJECT_HEATMAP` or `RELATION_HEATMAP`.
            heatmap_offset: Added to a cell's probability for the comparison with `threshold`.
            threshold: The value that (cell probability + offset) * slot probability must exceed.

        Returns:
            The M selected slots, and their (M,) cell probability * slot probability.
        """
        heatmap = maps.heatmaps[heatmap_index]
        top_cells = heatmap.argsort(dim=1, descending=True, stable=True)[:, :TOP_CELL_COUNT]
        first_cells = torch.arange(len(heatmap), device=heatmap.device)[:, None] * heatmap.shape[1]
        cells = (top_cells + first_cells).ravel()
        outputs = self(maps, cells)
        cell_scores = heatmap.ravel()[cells, None].sigmoid()
        slot_scores = outputs["score"][..., 0].sigmoid()
        is_selected = (cell_scores + heatmap_offset) * slot_scores > threshold
        cell_indices, slot_indices = is_selected.nonzero().T
        is_matched = torch.ones_like(slot_indices, dtype=torch.bool)
        slots = SlotAssignment(cells, outputs, cell_indices, slot_indices, is_matched)
        return slots, (cell_scores * slot_scores)[cell_indices, slot_indices]
