"""Triplet retrieval: a diagnosis that objects alone cannot pass, and that needs no captions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.common import ragged
from workbench.common.errors import WorkbenchError
from workbench.common.fingerprints import compute_fingerprint
from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs
from workbench.data.vocabulary import Vocabulary
from workbench.retrieval.graph_index import GraphIndex, WeightedQuery, group_equal_rows
from workbench.retrieval.image_graphs import (
    CONTROLS,
    GraphSource,
    build_ground_truth_graphs,
    build_image_graphs,
    describe_graph_source,
    format_method_name,
    list_search_decisions,
    parse_graph_source,
)
from workbench.retrieval.settings import RetrievalSettings
from workbench.retrieval.text_graph import Triplet
from workbench.retrieval.word_matching import PredicateWeights
from workbench.runs.run import Run

TRIPLET_METRIC = "retrieval_mAP"  # "mAP" is the metric of detection
GRAPH_SETTINGS = ("edges", "min_score")


@dataclass(frozen=True, eq=False)
class TripletScores:
    """The result of triplet retrieval for one method. `Study.save` accepts it as it does `Scores`.

    Attributes:
        queries: The subject, predicate and object of each query.
        query_scores: (queries,) average precision of each query, in percent.
        about: The labels, such as "model", "method", "seed" and "images" (the gallery size).
        configuration: Everything except the seed that determines the result.
    """

    queries: list[Triplet]
    query_scores: Array
    about: dict[str, Any]
    configuration: dict[str, Any]

    def __repr__(self) -> str:
        return f"TripletScores({self.about['method']}: mAP {self[TRIPLET_METRIC]:.1f})"

    def __getitem__(self, metric: str) -> float:
        return self.metrics[metric]

    @property
    def metrics(self) -> dict[str, float]:
        """The mean average precision in percent, as "retrieval_mAP"."""
        return {TRIPLET_METRIC: float(self.query_scores.mean())}

    @property
    def warnings(self) -> list[str]:
        """The caveats of the relation model that predicted the graphs."""
        return self.about["warnings"]

    @property
    def fingerprint(self) -> str:
        """A hash of `query_scores`."""
        return compute_fingerprint(self.query_scores)


def evaluate_triplet_retrieval(
    run: Run,
    graphs: GraphSource | Sequence[GraphSource] | None = None,
    *,
    split: str = "test",
    **settings: Any,
) -> list[TripletScores]:
    """Rank the images of a split for each triplet whose two classes have several predicates.

    An image is relevant to a query if it is annotated with that triplet. The images are ranked by
    graph matching, with the exact classes and predicate, so nothing is trained.

    Args:
        run: The relation model that predicts the graphs.
        graphs: One or several of: a `Decision`, an effect's name, "objects only" and "ground
            truth". By default the baseline, TDE if the model has it, and both controls.
        split: The split that provides the queries and the gallery.
        **settings: `edges` and `min_score`, as in `RetrievalSettings`.

    Returns:
        One result for each of `graphs`.

    Raises:
        WorkbenchError: No pair of classes has several predicates in the split.
    """
    retrieval_settings = RetrievalSettings.create(**settings)
    if unused_names := sorted(settings.keys() - GRAPH_SETTINGS):
        raise WorkbenchError(
            f"Triplet retrieval trains nothing, so it has no setting {unused_names[0]!r}. Its "
            f"settings are: {', '.join(GRAPH_SETTINGS)}."
        )
    if graphs is None:
        graphs = [*list_search_decisions(run), *CONTROLS]
    elif isinstance(graphs, GraphSource):
        graphs = [graphs]
    sources = [parse_graph_source(source) for source in graphs]
    warnings = run.check_split(split)
    images, vocabulary = run.split(split), run.vocabulary
    relevant_images = select_queries(images)
    if not relevant_images:
        raise WorkbenchError(
            f"Triplet retrieval has no query: no pair of classes has several predicates in "
            f"{run.dataset.title}'s {split} split."
        )
    query_names = [
        (vocabulary.classes[subject], vocabulary.predicates[predicate], vocabulary.classes[object_])
        for subject, object_, predicate in relevant_images
    ]
    about = {
        "dataset": run.dataset.title,
        "task": "s2gr",
        "model": run.model_name,
        "seed": run.settings.seed,
        "split": split,
        "protocol": run.settings.task,
        "images": len(images),
        "warnings": warnings,
    }
    configuration = {"protocol": run.settings.task, "annotations": images.compute_fingerprint()[:8]}
    for name in GRAPH_SETTINGS:
        configuration[f"retrieval.{name}"] = getattr(retrieval_settings, name)
    galleries = build_image_graphs(run, images, sources, retrieval_settings)
    results = []
    for source in sources:
        index = GraphIndex(galleries[source])
        precisions = [
            compute_average_precision(index.score_images(_build_query(triplet, vocabulary)), rows)
            for triplet, rows in relevant_images.items()
        ]
        results.append(
            TripletScores(
                query_names,
                100 * np.array(precisions),
                about | {"method": format_method_name(run, source)},
                configuration | describe_graph_source(run, source),
            )
        )
    return results


def select_queries(images: SceneGraphs) -> dict[tuple[int, ...], Array]:
    """Find the annotated triplets whose pair of classes also occurs with another predicate.

    Returns:
        The indices of the relevant images, by subject class, object class and predicate.
    """
    targets = build_ground_truth_graphs(images)
    rows_by_triplet = group_equal_rows(targets.triplets)
    predicate_counts = Counter(triplet[:2] for triplet in rows_by_triplet)
    return {
        triplet: np.unique(targets.relation_image_indices[rows])
        for triplet, rows in sorted(rows_by_triplet.items())
        if predicate_counts[triplet[:2]] > 1
    }


def compute_average_precision(scores: Array, relevant_indices: Array) -> float:
    """Compute the expected average precision, from 0 to 1, if ties are in random order.

    The objects-only control consists of ties, so any fixed order of them would bias a comparison.

    Args:
        scores: (images,) similarities.
        relevant_indices: The distinct indices of one or more relevant images.
    """
    _, group_indices, group_sizes = np.unique(-scores, return_inverse=True, return_counts=True)
    relevant_counts = np.bincount(group_indices[relevant_indices], minlength=len(group_sizes))
    groups = ragged.compute_group_indices(group_sizes)  # of each rank
    # Given a relevant image at a rank, each earlier rank of its group is relevant at this rate.
    rates = (relevant_counts - 1) / np.maximum(group_sizes - 1, 1)
    earlier_counts = relevant_counts.cumsum() - relevant_counts
    tied_counts = ragged.compute_indices_within_groups(groups) * rates[groups]
    precisions = (earlier_counts[groups] + tied_counts + 1) / np.arange(1, len(scores) + 1)
    relevance_probabilities = (relevant_counts / group_sizes)[groups]
    return float(relevance_probabilities @ precisions) / len(relevant_indices)


def _build_query(triplet: tuple[int, ...], vocabulary: Vocabulary) -> WeightedQuery:
    subject, object_, predicate = triplet
    class_weights = np.zeros((2, len(vocabulary.classes)), np.float32)
    class_weights[[0, 1], [subject, object_]] = 1
    forward, inverse = np.zeros((2, len(vocabulary.predicates)), np.float32)
    forward[predicate] = 1
    return WeightedQuery(list(class_weights), [(0, 1, PredicateWeights(forward, inverse))])
