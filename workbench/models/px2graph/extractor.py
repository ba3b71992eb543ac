"""The feature extractor of Pixels2Graphs, which gives each object a slot and a tag."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.batching.batch import Batch, Preprocessor
from workbench.common import ragged
from workbench.common.boxes import clamp_inverted_boxes, compute_box_centers
from workbench.common.errors import WorkbenchError
from workbench.common.settings import TASKS, Settings
from workbench.data.graphs import SceneGraphs
from workbench.features.base import FeatureExtractor, ObjectFeatures
from workbench.features.hourglass import STRIDE, HourglassOutput, StackedHourglass
from workbench.features.letterbox import Letterbox, LetterboxPreprocessor
from workbench.models.label_decoding import select_foreground_labels
from workbench.models.px2graph import anchors
from workbench.models.px2graph.anchors import ANCHOR_COUNT
from workbench.models.px2graph.presets import PRESET_CONFIGS
from workbench.models.px2graph.slots import (
    OBJECT_HEATMAP,
    TAG_WIDTH,
    SlotAssignment,
    SlotHeads,
    SlotOutputs,
)

OBJECT_SLOT_COUNT = 3
OBJECT_HEATMAP_OFFSET = 0.09  # see `SlotHeads.propose_slots`
OBJECT_THRESHOLD = 0.15
NMS_IOU_THRESHOLD = 0.5
PIXELS_PER_PASS = 1 << 19


class HourglassState(NamedTuple):
    """The `extractor_state` of `HourglassExtractor`."""

    maps: HourglassOutput
    object_slots: SlotAssignment  # one item per box, in order


def gather_target_probabilities(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the (M, S) softmax probability of (M,) `targets` under (M, S, C) slot logits."""
    return logits.softmax(2).take_along_dim(targets[:, None, None], 2)[..., 0]


def gather_box_offsets(slots: SlotAssignment, anchor_indices: Tensor) -> Tensor:
    """Return the (M, 4) box offsets that each object's slot predicts for its (M,) anchor."""
    offsets = slots.gather_output("offsets").unflatten(1, (ANCHOR_COUNT, 4))
    return offsets.take_along_dim(anchor_indices[:, None, None], 1)[:, 0]


class HourglassExtractor(FeatureExtractor):
    """A stacked hourglass and the object slots. An object's features are its tag.

    Attributes:
        taught: Scalar buffer with the index in `TASKS` of the training task, which determines the
            box maps that the network receives.
        box_map_count: The number of box maps: one per anchor (SGCls) and per class (PredCls).
    """

    taught: Tensor

    def __init__(self, settings: Settings, class_count: int) -> None:
        super().__init__()
        input_side = settings.input_side
        if input_side % STRIDE:
            raise WorkbenchError(
                f"Setting 'input_side' must be a multiple of {STRIDE}; got {input_side}."
            )
        self.settings = settings
        self.config = PRESET_CONFIGS[settings.preset]
        self.feature_width = settings.feature_width
        self.grid_side = input_side // STRIDE
        self.images_per_pass = max(1, PIXELS_PER_PASS // input_side**2)
        self.box_map_count = ANCHOR_COUNT + class_count - 1
        self._preprocessor = LetterboxPreprocessor(input_side)
        self.network = StackedHourglass(
            input_side,
            self.feature_width,
            settings.stacks,
            2 * self.box_map_count,
            self.config.layers,
        )
        output_widths = {
            "class": class_count - 1,
            "tag": TAG_WIDTH,
            "anchor": ANCHOR_COUNT,
            "offsets": 4 * ANCHOR_COUNT,
        }
        self.heads = SlotHeads(
            self.feature_width,
            settings.hidden_width,
            OBJECT_SLOT_COUNT,
            output_widths,
            self.config.tag_position_scale,
        )
        self.register_buffer("taught", torch.tensor(TASKS.index(settings.task)))

    @property
    def preprocessor(self) -> Preprocessor:
        """The host-side preprocessing, which letterboxes the images."""
        return self._preprocessor

    def forward(self, batch: Batch) -> ObjectFeatures:
        """Assign each given box to a slot or, in SGDet inference, detect the boxes.

        Raises:
            WorkbenchError: If the batch's task provides less input than the training task did.
        """
        letterbox, task = Letterbox.from_batch(batch), batch.task
        if self.training:
            letterbox = letterbox.apply_jitter(self.config.jitter)
            self.taught.fill_(TASKS.index(task))
        elif TASKS.index(task) > self.taught:
            raise WorkbenchError(
                f"This px2graph model was trained for {TASKS[int(self.taught)]}, and requires "
                f"inputs that task={task!r} does not provide. Train one with --task {task}."
            )
        if task == "sgdet" and not self.training:
            return self._detect_objects(batch.graphs, letterbox)
        return self._assign_given_boxes(batch, letterbox)

    def _assign_given_boxes(self, batch: Batch, letterbox: Letterbox) -> ObjectFeatures:
        image_indices, labels = batch.image_indices, batch.labels
        boxes = letterbox.map_to_input(batch.boxes, image_indices)
        anchor_indices = anchors.match_anchors(boxes, self.grid_side)
        centers = compute_box_centers(boxes)
        is_inside = ((centers >= 0) & (centers < self.settings.input_side)).all(1)
        is_visible = is_inside | (not self.training)  # jitter can move a box out of the input
        training_task = TASKS[int(self.taught)]
        box_maps = None
        if training_task != "sgdet":
            map_indices = (
                ANCHOR_COUNT + labels - 1 if training_task == "predcls" else anchor_indices
            )
            box_maps = anchors.rasterize_box_maps(
                boxes[is_visible],
                image_indices[is_visible],
                map_indices[is_visible],
                (len(batch.graphs), self.box_map_count, self.grid_side),
            )
        maps = self._compute_maps(letterbox, box_maps)

        def compute_affinity(outputs: SlotOutputs) -> Tensor:
            # In inference, only the score distinguishes an occupied slot from an empty one.
            score_weight = max(self.config.match_score_weight, 0 if self.training else 1)
            affinity = gather_target_probabilities(outputs["anchor"], anchor_indices)
            affinity = affinity + score_weight * outputs["score"][..., 0].sigmoid()
            if self.training or batch.task == "predcls":
                affinity = affinity + gather_target_probabilities(outputs["class"], labels)
            return affinity

        cells = anchors.locate_object_cells(boxes, image_indices, self.grid_side)
        slots = self.heads.assign_slots(maps, cells, compute_affinity, is_visible)
        state = HourglassState(maps, slots)
        return self._build_objects(batch.graphs, labels, image_indices, boxes, state, batch.task)

    def _detect_objects(self, graphs: SceneGraphs, letterbox: Letterbox) -> ObjectFeatures:
        from workbench.detection.ops import apply_nms  # torchvision takes seconds to import

        maps = self._compute_maps(letterbox, None)
        slots, scores = self.heads.propose_slots(
            maps, OBJECT_HEATMAP, OBJECT_HEATMAP_OFFSET, OBJECT_THRESHOLD
        )
        anchor_indices = slots.gather_output("anchor").argmax(1)
        labels = select_foreground_labels(slots.gather_output("class"))
        offsets = gather_box_offsets(slots, anchor_indices)
        boxes = anchors.decode_boxes(offsets, slots.assigned_cells, anchor_indices, self.grid_side)
        image_indices = slots.assigned_cells // self.grid_side**2

        rows = (scores >= self.settings.score_threshold).nonzero()[:, 0]
        clipped_boxes = boxes.clamp(0, self.settings.input_side)
        groups = image_indices * self.box_map_count + labels
        rows = rows[apply_nms(clipped_boxes[rows], scores[rows], groups[rows], NMS_IOU_THRESHOLD)]

        original_boxes = clamp_inverted_boxes(letterbox.map_to_original(boxes, image_indices))
        host_image_indices, host_boxes, host_labels, host_scores = (
            column[rows].detach().cpu().numpy()
            for column in (image_indices, original_boxes, labels, scores)
        )
        top = ragged.select_top_per_group(host_image_indices, host_scores, self.settings.max_boxes)
        box_counts = np.bincount(host_image_indices[top], minlength=len(graphs))
        detections = graphs.replace_boxes(
            box_counts, host_boxes[top], host_labels[top], host_scores[top]
        )
        rows = rows[torch.tensor(top)]
        state = HourglassState(maps, slots.select_items(rows))
        return self._build_objects(
            detections, labels[rows], image_indices[rows], boxes[rows], state, "sgdet"
        )

    def _compute_maps(self, letterbox: Letterbox, box_maps: Tensor | None) -> HourglassOutput:
        pixels = letterbox.pixels.contiguous(memory_format=torch.channels_last)
        if box_maps is not None:
            box_maps = box_maps.contiguous(memory_format=torch.channels_last)
        return self.network(pixels, box_maps)

    def _build_objects(
        self,
        graphs: SceneGraphs,
        labels: Tensor,
        image_indices: Tensor,
        boxes: Tensor,
        state: HourglassState,
        task: str,
    ) -> ObjectFeatures:
        return ObjectFeatures(
            graphs,
            labels,
            image_indices,
            boxes,
            image_sizes=torch.full_like(boxes[:, :2], self.settings.input_side),
            features=state.object_slots.gather_output("tag"),
            logits=None if task == "predcls" else state.object_slots.gather_output("class"),
            extractor_state=state,
        )
