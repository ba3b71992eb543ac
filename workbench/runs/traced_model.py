"""A relation model with its decision as one function of tensors, which `torch.export` can trace.

The models and the decision rules run unchanged. This module replaces only the index arithmetic that
ordinary inference does in NumPy: the crop of the layout and the ranking of the pairs.
"""

import copy
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from workbench.batching.batch import collate_batch
from workbench.data.graphs import SceneGraphs
from workbench.decision.adjustments import compute_foreground_factors
from workbench.decision.decision import Decision
from workbench.decision.effects import compute_effect_logits
from workbench.evidence.evidence import Evidence
from workbench.features.base import ObjectFeatures, PaddedGrid
from workbench.models.base import BranchLogits, RelationModel
from workbench.models.imp import IterativeMessagePassing
from workbench.models.interventions import Intervention, InterventionPoint
from workbench.models.plain import PlainModel

UNLIMITED_PAIR_COUNT = 1 << 40  # as `pairs_per_pass`: a traced loop over chunks has a fixed length


class SingleImageObjects(ObjectFeatures):
    """The objects of one image, whose padding does not depend on the host's box counts."""

    @cached_property
    def grid(self) -> PaddedGrid:
        """One slot for each box."""
        box_count = self.boxes.shape[0]
        return PaddedGrid(self.image_indices, torch.arange(box_count), (1, box_count))


class TracedModel(nn.Module):
    """Ranks the relations among the N labeled boxes of one image, for N of at least 2.

    Args:
        model: A model with layout features. A CPU copy of it is used.
        decision: A decision whose effect is built in.
        example: One image with labeled boxes. It fills the host fields, which nothing may read.
    """

    def __init__(self, model: RelationModel, decision: Decision, example: SceneGraphs) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).cpu().eval()
        self.model.source.pairs_per_pass = UNLIMITED_PAIR_COUNT
        self.decision = decision
        self.batch = collate_batch(example, model.source.preprocessor, "predcls")
        self.untrained = ~self.model.trained.numpy()
        for module in self.model.modules():
            if isinstance(module, InterventionPoint):
                _ = module.is_measured  # caches the result: a trace cannot branch on a buffer

    def forward(
        self, boxes: Tensor, labels: Tensor, box_scores: Tensor, pairs: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Map `onnx_export.INPUTS` and all (P, 2) ordered pairs to `onnx_export.OUTPUTS`."""
        branches = self._compute_branches(self._extract_objects(boxes, labels), pairs)
        predicate_scores, is_kept = self._score_predicates(branches)
        best_scores, best_columns = predicate_scores[:, 1:].max(1)
        scores = box_scores[pairs[:, 0]] * box_scores[pairs[:, 1]] * best_scores
        order = scores.argsort(descending=True, stable=True)
        is_kept = is_kept[order]
        if self.decision.top:
            is_kept = is_kept & (is_kept.long().cumsum(0) <= self.decision.top)
        rows = order[is_kept]
        return pairs[rows], best_columns[rows] + 1, scores[rows], predicate_scores[rows]

    def _extract_objects(self, boxes: Tensor, labels: Tensor) -> ObjectFeatures:
        """Crop the image to its boxes, as `preprocess_layout` does, and run the extractor."""
        origin = boxes[:, :2].amin(0, keepdim=True)
        extent = (boxes[:, 2:].amax(0, keepdim=True) + 1).clamp(min=1)
        batch = replace(
            self.batch,
            boxes=boxes - origin.repeat(1, 2),
            labels=labels,
            image_indices=torch.zeros_like(labels),
            image_sizes=extent - origin,
        )
        return SingleImageObjects(**vars(self.model.source(batch)))

    def _compute_branches(self, objects: ObjectFeatures, pairs: Tensor) -> BranchLogits:
        model = self.model
        if isinstance(model, PlainModel | IterativeMessagePassing):
            # In evaluation mode, this is their inference on pairs that the caller enumerates.
            return model.score_samples(objects, F.pad(pairs, (0, 1)), objects.graphs).branch_logits
        intervention = Intervention.from_name(model.settings.intervention, model.settings.fill)
        branch_names = self.decision.get_required_branches(model.fusion)
        return model.prepare_inference(objects, branch_names, intervention).score_pairs(pairs)

    def _score_predicates(self, branches: BranchLogits) -> tuple[Tensor, Tensor]:
        """Return the (P, R) scores of `Decision.score_pairs`, and the (P,) mask of NRF."""
        model, decision, example = self.model, self.decision, self.batch.graphs
        evidence = Evidence(
            example,
            example.relations[:0, :2],
            dict(branches),
            model.fusion,
            model.settings.uses_sigmoid,
            self.untrained,
        )
        logits = compute_effect_logits(evidence, decision.effect, decision.strength)
        scores = evidence.scores(decision.adjust_logits(logits, model.predicate_counts))
        is_kept = torch.ones_like(scores[:, 0], dtype=torch.bool)
        if decision.nrf is None and not decision.foreground:
            return scores, is_kept
        background = evidence.scores(evidence.factual())[:, 0]
        if decision.foreground:
            scores = scores[:, 1:]
            factors = compute_foreground_factors(scores.amax(1), background, decision.foreground)
            scores = torch.cat([background[:, None], scores * factors[:, None]], 1)
        return scores, is_kept if decision.nrf is None else background < decision.nrf
