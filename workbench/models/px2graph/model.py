"""The relation head of Pixels2Graphs, whose slots identify their two objects by tags."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from workbench.common import ragged
from workbench.common.ragged import Array
from workbench.common.settings import Settings
from workbench.data.graphs import SceneGraphs
from workbench.features.base import FeatureExtractor, ObjectFeatures
from workbench.models.base import BranchLogits, InferenceState, RelationModel, RelationOutput
from workbench.models.interventions import Intervention
from workbench.models.losses import PredicateLoss
from workbench.models.px2graph import anchors
from workbench.models.px2graph.extractor import (
    HourglassExtractor,
    HourglassState,
    gather_box_offsets,
    gather_target_probabilities,
)
from workbench.models.px2graph.losses import (
    compute_class_loss,
    compute_heatmap_loss,
    compute_offset_loss,
    compute_pull_loss,
    compute_push_loss,
    compute_score_loss,
)
from workbench.models.px2graph.slots import (
    MASKED_LOGIT,
    OBJECT_HEATMAP,
    RELATION_HEATMAP,
    TAG_WIDTH,
    SlotAssignment,
    SlotHeads,
    SlotOutputs,
)
from workbench.models.sampling import drop_self_relations

RELATION_SLOT_COUNT = 6
RELATION_HEATMAP_OFFSET = 0.02  # see `SlotHeads.propose_slots`
MAX_RELATIONS = 200  # per image, in one training step
ENDPOINT_TAGS = ("subject_tag", "object_tag")


def find_nearest_objects(tags: Tensor, image_indices: Tensor, objects: ObjectFeatures) -> Tensor:
    """Return the (M,) row of the object, in each tag's image, whose own tag is nearest to it.

    Args:
        tags: (M, TAG_WIDTH) tags that relation slots predict.
        image_indices: (M,) image of each tag.
        objects: The objects, whose features are their tags.
    """
    object_tags = objects.grid.pad(objects.features, fill=torch.inf)[image_indices]
    distances = (object_tags - tags[:, None]).square().sum(2)
    return objects.upload_array(objects.graphs.box_offsets)[image_indices] + distances.argmin(1)


def compute_pair_logits(pair_scores: Tensor, logits: Tensor, sigmoid: bool) -> Tensor:
    """Combine each pair's probability of being related with its predicate logits.

    Args:
        pair_scores: (P,) probabilities.
        logits: (P, R) predicate logits, with a masked background.
        sigmoid: Whether probabilities are the sigmoids of logits, or their softmax.

    Returns:
        (P, R) logits. Their probability is 1 - pair score for the background, and pair score *
        predicate probability for each predicate.
    """
    scores = pair_scores[:, None] * (logits.sigmoid() if sigmoid else logits.softmax(1))
    scores[:, 0] = 1 - pair_scores
    scores = scores.clamp(1e-30, 1 - 1e-7)  # so that every logit is finite
    return scores.logit() if sigmoid else scores.log()


@dataclass(frozen=True, eq=False, kw_only=True)
class SlotRelationOutput(RelationOutput):
    """A training output whose P pairs are the annotated relations that were matched to a slot.

    Attributes:
        relation_slots: The slots of the P relations.
        relation_cells: The heatmap cell of every annotated relation, with or without a slot.
        target_tags: (P, 2, TAG_WIDTH) tags of each relation's subject and object.
    """

    relation_slots: SlotAssignment
    relation_cells: Tensor
    target_tags: Tensor


class Pixels2Graphs(RelationModel):
    """Relation slots on the feature map of a `HourglassExtractor`. It has one branch."""

    def __init__(
        self,
        settings: Settings,
        extractor: FeatureExtractor,
        class_count: int,
        predicate_count: int,
    ) -> None:
        assert isinstance(extractor, HourglassExtractor), "px2graph requires features='hourglass'"
        super().__init__(settings, extractor, class_count, predicate_count)
        self.config = extractor.config
        self.grid_side = extractor.grid_side
        output_widths = {"class": predicate_count - 1} | dict.fromkeys(ENDPOINT_TAGS, TAG_WIDTH)
        self.heads = SlotHeads(
            extractor.feature_width,
            settings.hidden_width,
            RELATION_SLOT_COUNT,
            output_widths,
            self.config.tag_position_scale,
        )

    def count_loss_examples(self, train: SceneGraphs) -> Array:
        """Return the (R,) relation counts. The heads have no background class to count."""
        return np.bincount(train.relations[:, 2], minlength=len(self.trained))

    def compute_losses(self, output: RelationOutput, loss: PredicateLoss) -> dict[str, Tensor]:
        """Return the losses of the two heatmaps and of the object and relation slots."""
        assert isinstance(output, SlotRelationOutput)
        state: HourglassState = output.objects.extractor_state
        slots = output.relation_slots
        logits, targets = output.branch_logits["prior"], output.get_predicate_targets()
        terms = self._compute_object_losses(output.objects)
        terms["relation_heat"] = compute_heatmap_loss(
            state.maps.heatmaps[RELATION_HEATMAP],
            output.relation_cells,
            self.config.heatmap_sample_count,
        )
        terms["relation_score"] = compute_score_loss(slots)
        terms["predicate"] = loss(logits, targets) if len(targets) else logits.sum()
        predicted_tags = torch.stack([slots.gather_output(name) for name in ENDPOINT_TAGS], 1)
        terms["pull"] = compute_pull_loss(predicted_tags, output.target_tags)
        return terms

    def _compute_object_losses(self, objects: ObjectFeatures) -> dict[str, Tensor]:
        state: HourglassState = objects.extractor_state
        is_matched = state.object_slots.is_matched
        slots = state.object_slots.select_items(is_matched)
        boxes, cells = objects.boxes[is_matched], slots.assigned_cells
        anchor_indices = anchors.match_anchors(boxes, self.grid_side)
        target_offsets = anchors.encode_boxes(boxes, cells, anchor_indices, self.grid_side)
        terms = {
            "object_heat": compute_heatmap_loss(
                state.maps.heatmaps[OBJECT_HEATMAP], cells, self.config.heatmap_sample_count
            ),
            "object_score": compute_score_loss(slots),
            "object": compute_class_loss(slots.gather_output("class"), objects.labels[is_matched]),
            "anchor": compute_class_loss(slots.gather_output("anchor"), anchor_indices),
        }
        offsets = gather_box_offsets(slots, anchor_indices)
        terms["offsets"] = self.config.box_weight * compute_offset_loss(offsets, target_offsets)
        terms["push"] = compute_push_loss(
            objects.features[is_matched], objects.image_indices[is_matched], self.config.push_margin
        )
        return terms

    def score_samples(
        self, objects: ObjectFeatures, samples: Tensor, targets: SceneGraphs
    ) -> RelationOutput:
        """Assign the annotated relations to slots.

        The heatmap and the slot scores learn the background, so `samples` is unused.
        """
        state: HourglassState = objects.extractor_state
        relations = self._sample_relations(objects)
        predicates = relations[:, 2]
        target_tags = objects.features[relations[:, :2]]

        def compute_affinity(outputs: SlotOutputs) -> Tensor:
            predicted = torch.cat([outputs[name] for name in ENDPOINT_TAGS], 2)
            expected = target_tags.flatten(1)[:, None]
            if self.config.match_by_distance:
                similarity = -(predicted - expected).square().mean(2)
            else:
                similarity = (predicted * expected).sum(2)
            scores = self.config.match_score_weight * outputs["score"][..., 0].sigmoid()
            return gather_target_probabilities(outputs["class"], predicates) + similarity + scores

        subject_cells, object_cells = state.object_slots.assigned_cells[relations[:, :2].T]
        cells = anchors.locate_relation_cells(subject_cells, object_cells, self.grid_side)
        is_visible = torch.ones_like(cells, dtype=torch.bool)
        slots = self.heads.assign_slots(state.maps, cells, compute_affinity, is_visible)
        is_matched = slots.is_matched
        slots = slots.select_items(is_matched)
        relations = relations[is_matched]
        return SlotRelationOutput(
            objects,
            objects.logits,
            relations[:, :2],
            {"prior": slots.gather_output("class")},
            relations[:, 2],
            relation_slots=slots,
            relation_cells=cells,
            target_tags=target_tags[is_matched],
        )

    def _sample_relations(self, objects: ObjectFeatures) -> Tensor:
        """Return up to `MAX_RELATIONS` distinct relations per image, between matched objects."""
        state: HourglassState = objects.extractor_state
        relations = ragged.find_unique_rows(drop_self_relations(objects.graphs))
        is_matched: Array = state.object_slots.is_matched.cpu().numpy()
        is_endpoint_matched = is_matched[relations[:, :2]]
        relations = relations[is_endpoint_matched.all(1)]
        image_indices = objects.graphs.box_image_indices[relations[:, 0]]
        sort_keys = torch.rand(len(relations)).numpy()
        rows = ragged.select_top_per_group(image_indices, sort_keys, MAX_RELATIONS)
        return objects.upload_array(relations[rows])

    def prepare_inference(
        self, objects: ObjectFeatures, branch_names: Collection[str], intervention: Intervention
    ) -> InferenceState:
        """Propose pairs from the best cells of the relation heatmap, never from annotations."""
        state: HourglassState = objects.extractor_state
        slots, scores = self.heads.propose_slots(
            state.maps, RELATION_HEATMAP, RELATION_HEATMAP_OFFSET, self.config.relation_threshold
        )
        image_indices = slots.assigned_cells // self.grid_side**2
        endpoint_rows = [
            find_nearest_objects(slots.gather_output(name), image_indices, objects)
            for name in ENDPOINT_TAGS
        ]
        endpoints = torch.stack(endpoint_rows, 1)
        # Among the slots with the same subject and object, the one with the best score is used.
        order = scores.argsort(descending=True, stable=True)
        order = order[endpoints[order, 0] != endpoints[order, 1]]
        pairs = endpoints[order].cpu().numpy()
        keys, first_rows = np.unique(ragged.compute_pair_keys(pairs), return_index=True)
        selected = order[objects.upload_array(first_rows)]
        # An untrained predicate must take no probability, because `Evidence` sets its score to 0.
        logits = slots.gather_output("class")[selected].masked_fill(~self.trained, MASKED_LOGIT)
        pair_logits = compute_pair_logits(scores[selected], logits, self.settings.uses_sigmoid)

        def score_pairs(pair_indices: Tensor) -> BranchLogits:
            rows = np.searchsorted(keys, ragged.compute_pair_keys(pair_indices.cpu().numpy()))
            return {"prior": pair_logits[objects.upload_array(rows)]}

        return InferenceState(objects.logits, score_pairs, pairs[first_rows])
