"""The mean average precisions of human-object interaction (HOI) detection."""

from dataclasses import replace
from typing import Self

import numpy as np

from workbench.common import ragged
from workbench.common.errors import WorkbenchError, format_list
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.data.vocabulary import normalize_spelling
from workbench.metrics.average_precision import AveragePrecision, mark_first_claims
from workbench.metrics.base import METRICS, BatchMetric, MetricConfig
from workbench.metrics.batch import MatchedBatch
from workbench.metrics.matching import Matches

SUBJECT_CLASS = "person"
MIN_DEPTH = 1000  # triplets per image; with no limit, SGDet would keep 150,000 of each image


@METRICS.register_entry("interactions", protocol="hoi")
class InteractionMetric(BatchMetric):
    """Role mAP (Gupta & Malik 2015) and HICO-DET's mAP, over the triplets of a person.

    Role mAP has one AP per predicate, and ignores the object's class. A detection can match only
    a relation of the annotated person that it overlaps most. HICO-DET's mAP has one AP per
    combination of a predicate and an object class.
    """

    def __init__(self, config: MetricConfig) -> None:
        super().__init__(config)
        classes = [normalize_spelling(name) for name in config.vocabulary.classes]
        if SUBJECT_CLASS not in classes:
            raise WorkbenchError(
                f"protocol='hoi' requires the class {SUBJECT_CLASS!r}; the classes are "
                f"{format_list(config.vocabulary.classes[1:])}."
            )
        self.subject_label = classes.index(SUBJECT_CLASS)
        self.roles = AveragePrecision()
        self.interactions = AveragePrecision()

    def update_batch(self, batch: MatchedBatch) -> None:
        """Add the detections of one batch."""
        options = self.config.options
        targets = batch.targets
        targets = replace(
            targets, relations=targets.relations[targets.triplets[:, 0] == self.subject_label]
        )
        predictions = batch.predictions
        has_subject = predictions.objects.labels[predictions.pairs[:, 0]] == self.subject_label
        predictions = predictions.select_pairs(has_subject)
        pair_rows, predicates = predictions.rank_triplets(
            max(options.depth, MIN_DEPTH), options.predicate_limit
        )
        relations = np.column_stack([predictions.pairs.take(pair_rows, 0), predicates])
        graphs = replace(predictions.objects, relations=relations)
        predicate_scores = predictions.predicate_scores[pair_rows, predicates].astype(np.float32)
        scores = predictions.pair_scores[pair_rows] * predicate_scores

        # Every subject is a person, so the image and the predicate select the candidates.
        target_rows, rows = ragged.match_equal_keys(
            self._compute_join_keys(targets), self._compute_join_keys(graphs)
        )

        def find_matches(is_candidate: Array) -> Array:
            candidates = target_rows[is_candidate], rows[is_candidate]
            matches = Matches.from_graphs(targets, graphs, candidates=candidates)
            links = np.arange(len(matches.ious))
            return mark_first_claims(matches, links)

        target_categories = self._compute_categories(targets)
        categories = self._compute_categories(graphs)
        is_true = find_matches(target_categories[target_rows] == categories[rows])
        self.interactions.add_detections(target_categories, categories, scores, is_true)

        assigned_subjects = batch.box_matches.best_target_rows[relations[rows, 0]]
        is_true = find_matches(assigned_subjects == targets.relations[target_rows, 0])
        self.roles.add_detections(targets.relations[:, 2], predicates, scores, is_true)

    def _compute_join_keys(self, graphs: SceneGraphs) -> Array:
        predicate_count = len(self.config.vocabulary.predicates)
        return graphs.relation_image_indices * predicate_count + graphs.relations[:, 2]

    def _compute_categories(self, graphs: SceneGraphs) -> Array:
        _, objects, predicates = graphs.relations.T
        return predicates * len(self.config.vocabulary.classes) + graphs.labels[objects]

    def merge_state(self, other: Self) -> None:
        """Add the detections of `other`."""
        self.roles.merge_state(other.roles)
        self.interactions.merge_state(other.interactions)

    def compute(self) -> dict[str, float]:
        """Compute "role_mAP" and "interaction_mAP" in percent."""
        metrics = {}
        for name, detections in ("role_mAP", self.roles), ("interaction_mAP", self.interactions):
            values, counts = detections.compute()
            metrics[name] = float(values[counts > 0].mean()) if counts.any() else np.nan
        return metrics

    def compute_per_predicate(self) -> dict[str, Array]:
        """Compute "role_AP" in percent."""
        values, _ = self.roles.compute(len(self.config.vocabulary.predicates))
        return {"role_AP": values}
