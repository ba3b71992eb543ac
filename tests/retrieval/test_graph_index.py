"""Graph matching."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.builders import VOCABULARY, generate_scenes
from workbench.retrieval.graph_index import GraphIndex, WeightedQuery
from workbench.retrieval.image_graphs import ScoredGraphs
from workbench.retrieval.word_matching import PredicateWeights


@pytest.mark.parametrize("seed", range(3))
def test_the_index_equals_a_loop_over_all_boxes_and_edges(seed):
    rng = np.random.default_rng(seed)
    graphs = generate_scenes(rng, 12)
    graphs = replace(graphs, scores=rng.random(len(graphs.labels), np.float32))
    shape = len(graphs.relations), 2
    predicates = rng.integers(1, len(VOCABULARY.predicates), shape)
    gallery = ScoredGraphs(graphs, predicates, rng.random(shape, np.float32) / 2)
    subject_weights, object_weights = rng.random((2, len(VOCABULARY.classes)), np.float32)
    forward, inverse = rng.random((2, len(VOCABULARY.predicates)), np.float32)
    expected = []
    for index in range(len(graphs)):
        image = gallery.select_images(np.array([index]))
        labels, scores = image.graphs.labels, image.graphs.scores
        relation_score = 0
        for row, (first, second, _) in enumerate(image.graphs.relations):
            for subject, object_, weights in (first, second, forward), (second, first, inverse):
                score = weights[image.predicates[row]] @ image.predicate_scores[row]
                score *= subject_weights[labels[subject]] * object_weights[labels[object_]]
                relation_score = max(
                    relation_score, score * (scores[first] * scores[second]) ** 0.5
                )
        entity_scores = [
            max(weights[labels] * scores) for weights in (subject_weights, object_weights)
        ]
        expected.append((np.mean(entity_scores) + relation_score) / 2)
    query = WeightedQuery(
        [subject_weights, object_weights], [(0, 1, PredicateWeights(forward, inverse))]
    )
    assert GraphIndex(gallery).score_images(query) == pytest.approx(expected, abs=1e-6)
