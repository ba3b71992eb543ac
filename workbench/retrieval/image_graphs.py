"""The graphs that represent images in retrieval: a method's predictions, or one of two controls."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from workbench.common import ragged
from workbench.common.errors import resolve_choice
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.decision.decision import Decision
from workbench.decision.effects import EFFECTS
from workbench.decision.predictions import Predictions
from workbench.models.sampling import drop_self_relations
from workbench.retrieval.settings import RetrievalSettings
from workbench.runs.identity import describe_settings
from workbench.runs.run import Run

OBJECTS_ONLY = "objects only"
GROUND_TRUTH = "ground truth"
CONTROLS = (OBJECTS_ONLY, GROUND_TRUTH)
GraphSource = Decision | str  # a string is one of `CONTROLS`
PREDICATES_PER_EDGE = 10  # bounds the size of a gallery, whatever the vocabulary


@dataclass(frozen=True, eq=False)
class ScoredGraphs:
    """Scene graphs with the K best predicates of each of their E edges.

    Attributes:
        graphs: The graphs, with the best predicate of each edge.
        predicates: (E, K) int32 predicate indices.
        predicate_scores: (E, K) float32 scores of `predicates`.
    """

    graphs: SceneGraphs
    predicates: Array
    predicate_scores: Array

    @classmethod
    def from_graphs(cls, graphs: SceneGraphs) -> "ScoredGraphs":
        """Give each relation's only predicate the score 1."""
        predicates = graphs.relations[:, 2:].astype(np.int32)
        return cls(graphs, predicates, np.ones(predicates.shape, np.float32))

    @classmethod
    def concat(cls, parts: Sequence["ScoredGraphs"]) -> "ScoredGraphs":
        """Concatenate one or more batches with the same K."""
        return cls(
            SceneGraphs.concat([part.graphs for part in parts]),
            np.concatenate([part.predicates for part in parts]),
            np.concatenate([part.predicate_scores for part in parts]),
        )

    def select_images(self, indices: Array) -> "ScoredGraphs":
        """Select images by their (n,) indices."""
        counts = self.graphs.relation_counts
        rows = ragged.concatenate_ranges(ragged.compute_offsets(counts)[indices], counts[indices])
        return ScoredGraphs(
            self.graphs[indices], self.predicates[rows], self.predicate_scores[rows]
        )

    def score_edges(self, rows: Array, predicate_weights: Array) -> Array:
        """Sum the scores of the (n,) edges `rows` with the (R,) weights, up to a maximum of 1."""
        weighted_scores = predicate_weights[self.predicates[rows]] * self.predicate_scores[rows]
        return np.minimum(weighted_scores.sum(1), 1)


def parse_graph_source(graphs: GraphSource) -> GraphSource:
    """Convert the name of an effect to a `Decision`, and validate the name of a control."""
    if isinstance(graphs, Decision):
        return graphs
    name = resolve_choice("kind of graph", graphs, [*EFFECTS.list_names(), *CONTROLS])
    return name if name in CONTROLS else Decision(name)


def list_search_decisions(run: Run, effect: str | None = None) -> list[GraphSource]:
    """Return the decisions that a search compares: the baseline and, if it differs, `effect`.

    The default effect is TDE, if the model has a causal graph.
    """
    effect = effect or ("tde" if run.model.fusion else "none")
    return list(dict.fromkeys([Decision(), Decision(effect)]))


def format_method_name(run: Run, source: GraphSource) -> str:
    """Return the name of `source` in tables, such as "TDE" or "objects only"."""
    return source if isinstance(source, str) else source.format_name(run.settings.training_label)


def describe_graph_source(run: Run, source: GraphSource) -> dict[str, Any]:
    """Return everything except the seed that determines the graphs of `source`."""
    configuration = describe_settings(run.metadata) | run.setting_overrides
    if isinstance(source, Decision):
        configuration |= asdict(source)
        configuration["rule_code"] = EFFECTS.compute_fingerprint(source.effect)
    return configuration


def filter_boxes_by_score(graphs: SceneGraphs, min_score: float) -> SceneGraphs:
    """Drop the boxes whose label score is below `min_score`, and their relations."""
    is_kept = graphs.scores >= np.float32(min_score)
    is_endpoint_kept = is_kept[graphs.relations[:, :2]]
    relations = graphs.relations[is_endpoint_kept.all(1)]
    new_box_indices = np.cumsum(is_kept) - 1
    relations[:, :2] = new_box_indices[relations[:, :2]]
    box_counts = np.bincount(graphs.box_image_indices[is_kept], minlength=len(graphs))
    objects = graphs.replace_boxes(
        box_counts, graphs.boxes[is_kept], graphs.labels[is_kept], graphs.scores[is_kept]
    )
    return replace(objects, relations=relations)


def build_predicted_graphs(predictions: Predictions, settings: RetrievalSettings) -> ScoredGraphs:
    """Keep the boxes that reach `settings.min_score`, and the pairs that `settings.edges` selects.

    "top" keeps an image's best pairs, as many as it has boxes. "foreground" follows the paper, and
    keeps the pairs in which a predicate outscores the background. That gives an effect several
    times as many pairs as the baseline, which confounds graph size with predicate quality.
    """
    is_box_kept = predictions.objects.scores >= np.float32(settings.min_score)
    kept = predictions.select_pairs(is_box_kept[predictions.pairs].all(1))
    if settings.edges == "foreground":
        kept = kept.select_pairs(kept.predicate_scores.argmax(1) > 0)
    else:
        objects, image_indices = kept.objects, kept.pair_image_indices
        box_counts = np.bincount(objects.box_image_indices[is_box_kept], minlength=len(objects))
        pair_ranks = ragged.compute_indices_within_groups(image_indices)
        kept = kept.select_pairs(pair_ranks < box_counts[image_indices])
    predicates = np.argsort(-kept.predicate_scores[:, 1:], 1)[:, :PREDICATES_PER_EDGE] + 1
    return ScoredGraphs(
        filter_boxes_by_score(kept.graphs, settings.min_score),
        predicates.astype(np.int32),
        np.take_along_axis(kept.predicate_scores, predicates, 1),
    )


def build_ground_truth_graphs(images: SceneGraphs) -> SceneGraphs:
    """Drop duplicate relations and self-loops, which no prediction has."""
    return replace(images, relations=ragged.find_unique_rows(drop_self_relations(images)))


def build_image_graphs(
    run: Run, images: SceneGraphs, sources: Sequence[GraphSource], settings: RetrievalSettings
) -> dict[GraphSource, ScoredGraphs]:
    """Build the graphs of `images` for each source, with one forward pass per image."""
    decisions = {
        source: source if isinstance(source, Decision) else Decision()
        for source in sources
        if source != GROUND_TRUTH
    }
    branches: set[str] = set()
    for decision in decisions.values():
        branches |= decision.get_required_branches(run.model.fusion)
    batches: dict[GraphSource, list[ScoredGraphs]] = {source: [] for source in decisions}
    if decisions:
        for evidence in run.predictor(images, branches):
            for source, decision in decisions.items():
                batches[source].append(build_predicted_graphs(decision(evidence), settings))
    graphs = {source: ScoredGraphs.concat(parts) for source, parts in batches.items()}
    if OBJECTS_ONLY in graphs:
        baseline = graphs[OBJECTS_ONLY].graphs
        objects = replace(baseline, relations=baseline.relations[:0])
        graphs[OBJECTS_ONLY] = ScoredGraphs.from_graphs(objects)
    if GROUND_TRUTH in sources:
        graphs[GROUND_TRUTH] = ScoredGraphs.from_graphs(build_ground_truth_graphs(images))
    return graphs
