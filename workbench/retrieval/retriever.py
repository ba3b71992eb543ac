"""`Retriever`: search and evaluation with a trained retrieval model."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from workbench.common.devices import Device, select_device
from workbench.common.errors import WorkbenchError
from workbench.common.files import PathLike, resolve_path
from workbench.common.ragged import Array
from workbench.common.weights import load_weights
from workbench.data.graphs import SceneGraphs
from workbench.data.load import DataLike, load_dataset
from workbench.decision.predictions import Predictions
from workbench.retrieval.encoder import GraphEncoder
from workbench.retrieval.graph_index import GraphIndex, WeightedQuery
from workbench.retrieval.image_graphs import ScoredGraphs, build_predicted_graphs
from workbench.retrieval.parser import parse_caption
from workbench.retrieval.ranking import Ranks, compute_target_ranks, select_galleries
from workbench.retrieval.search_results import SearchHit, SearchResult, match_query
from workbench.retrieval.storage import RetrieverFile
from workbench.retrieval.text_graph import TextGraph
from workbench.retrieval.vocabulary import UNKNOWN_INDEX, CaptionVocabulary
from workbench.retrieval.word_matching import WordMatcher

QUERY_BATCH_SIZE = 512


class Retriever:
    """A trained retrieval model, with the graphs of the test images as its gallery.

    The similarity of a query to an image is a weighted mean of their graph matching score (see
    `GraphIndex`) and the cosine of their embeddings. The setting `matching_weight` is the weight.

    Args:
        path: A file that `train_retriever` wrote.
        data: The dataset, which is needed only to display the gallery's images.
        device: As for `Run`.

    Attributes:
        encoder: The graph encoder, or None for `matching_weight=1`.
    """

    def __init__(
        self, path: PathLike, data: DataLike | None = None, *, device: Device = None
    ) -> None:
        self.path = resolve_path(path)
        self.metadata, weights, gallery, self._test_queries = RetrieverFile.read(self.path)
        self.settings = self.metadata.settings
        self.caption_vocabulary = CaptionVocabulary(self.metadata.words)
        self._matcher = WordMatcher(self.metadata.lemmas)
        self.encoder: GraphEncoder | None = None
        torch_device = select_device(device)
        if self.settings.has_encoder:
            with torch.random.fork_rng([]):  # initialization must not advance the global generator
                self.encoder = GraphEncoder(self.metadata.words, self.metadata.names, self.settings)
            load_weights(self.encoder, weights, self.path)
            self.encoder.to(torch_device)
        if data is not None:
            test_split = load_dataset(data).split("test")
            sources_by_id = dict(zip(test_split.ids, test_split.images, strict=True))
            sources = np.array([sources_by_id.get(name) for name in gallery.graphs.ids], object)
            gallery = replace(gallery, graphs=replace(gallery.graphs, images=sources))
        self._test_gallery = self._gallery = gallery

    def __repr__(self) -> str:
        return f"Retriever({self.method}: {len(self.gallery):,} images)"

    @property
    def gallery(self) -> SceneGraphs:
        """The graphs that `search` ranks."""
        return self._gallery.graphs

    @property
    def method(self) -> str:
        """The method whose graphs the model was trained on, such as "TDE"."""
        return self.metadata.about["method"]

    def over(self, graphs: SceneGraphs | Predictions) -> "Retriever":
        """Return a retriever with the same model and `graphs` as its gallery.

        Args:
            graphs: Scene graphs or predictions, with the indices of the run's vocabulary.
                Predictions rank better, since they have a score for every predicate.

        Raises:
            WorkbenchError: `graphs` is empty, or has an index outside the vocabulary.
        """
        if isinstance(graphs, Predictions):
            gallery = build_predicted_graphs(graphs, self.settings)
        else:
            gallery = ScoredGraphs.from_graphs(graphs)
        if not len(gallery.graphs):
            raise WorkbenchError("graphs is empty, so there is no image to search.")
        class_count = len(self.metadata.names.classes)
        predicate_count = len(self.metadata.names.predicates)
        has_unknown_class = (gallery.graphs.labels >= class_count).any()
        if has_unknown_class or (gallery.predicates >= predicate_count).any():
            raise WorkbenchError(
                "graphs has a class or a predicate that the model lacks: labels must be below "
                f"{class_count}, and predicates below {predicate_count}."
            )
        return self._replace_gallery(gallery)

    def search(self, sentence: str, top: int = 5) -> SearchResult:
        """Find the `top` images that are most similar to an English sentence.

        A sentence without a known object has no hits, and the result's `note` says why.
        """
        if top < 1:
            raise WorkbenchError(f"top must be at least 1; got {top}.")
        query = parse_caption(sentence)
        unknown_entities = [name for name in query.entities if not self._is_known_entity(name)]
        unknown_predicates = [
            name for *_, name in query.relations if not self._is_known_predicate(name)
        ]
        hits = []
        if len(unknown_entities) < len(query.entities):
            indexed_query = self.caption_vocabulary.index_graphs({"query": query})
            distances = 1 - self._compute_similarities([query], indexed_query)[0]
            weighted_query = WeightedQuery.from_text_graph(query, self._matcher)
            for index in np.argsort(distances, kind="stable")[:top].tolist():
                image = self._gallery.select_images(np.array([index]))
                objects, relations = match_query(image, weighted_query, self.metadata.names)
                captions = self.metadata.captions.get(image.graphs.ids[0], [])
                distance = float(distances[index])
                hits.append(SearchHit(image.graphs, distance, objects, relations, captions))
        unknown_words = list(dict.fromkeys(unknown_entities + unknown_predicates))
        return SearchResult(self.method, query, unknown_words, hits)

    def evaluate(self) -> list[Ranks]:
        """Evaluate on each gallery of test images, with all of an image's captions as its query.

        Raises:
            WorkbenchError: Fewer than two test images have captions.
        """
        metadata = self.metadata
        if len(self._test_queries) < 2:
            raise WorkbenchError(
                f"evaluate() needs captions for at least two test images; {self.path} has them "
                f"for {len(self._test_queries)}. evaluate_triplet_retrieval needs no captions."
            )
        configuration = {name: metadata.about.get(name) for name in ("dataset", "protocol")}
        configuration |= metadata.configuration
        for name, value in self.settings.model_dump(exclude={"seed"}).items():
            configuration[f"retrieval.{name}"] = value
        index_by_id = self._test_gallery.graphs.index_by_id
        results = []
        for query_indices in select_galleries(self._test_queries.ids):
            queries = self._test_queries[query_indices]
            image_indices = np.array([index_by_id[image_id] for image_id in queries.ids])
            retriever = self._replace_gallery(self._test_gallery.select_images(image_indices))
            about = metadata.about | {
                "task": "s2gr",
                "split": "test",
                "images": len(queries),
                "edges": retriever.gallery.relation_counts.mean(),
                "settings": self.settings,
            }
            results.append(Ranks(retriever._rank_targets(queries), about, configuration))
        return results

    def _replace_gallery(self, gallery: ScoredGraphs) -> "Retriever":
        retriever = copy.copy(self)
        retriever._gallery = gallery
        for name in "_gallery_embeddings", "_index":
            vars(retriever).pop(name, None)
        return retriever

    @cached_property
    def _gallery_embeddings(self) -> Tensor:
        assert self.encoder is not None
        return self.encoder.encode_unit_vectors(self.gallery, self.encoder.image)

    @cached_property
    def _index(self) -> GraphIndex:
        return GraphIndex(self._gallery)

    def _is_known_entity(self, name: str) -> bool:
        is_embedded = self.caption_vocabulary.get_entity_index(name) != UNKNOWN_INDEX
        return is_embedded or bool(self._matcher.match_entity(name).any())

    def _is_known_predicate(self, name: str) -> bool:
        is_embedded = self.caption_vocabulary.get_predicate_index(name) != UNKNOWN_INDEX
        return is_embedded or bool(np.any(self._matcher.match_predicate(name)))

    def _rank_targets(self, queries: SceneGraphs) -> Array:
        """Return the rank of gallery image i for query i."""
        ranks = []
        for start in range(0, len(queries), QUERY_BATCH_SIZE):
            batch = queries[start : start + QUERY_BATCH_SIZE]
            # Format 1 stores no text graphs, and does no matching.
            text_graphs = [self.metadata.text_graphs.get(name, TextGraph()) for name in batch.ids]
            similarities = self._compute_similarities(text_graphs, batch)
            ranks.append(compute_target_ranks(similarities, start + np.arange(len(batch))))
        return np.concatenate(ranks)

    def _compute_similarities(
        self, queries: Sequence[TextGraph], indexed_queries: SceneGraphs
    ) -> Array:
        """Return the (queries, images) similarities. `indexed_queries` is the encoder's input."""
        matching_weight = self.settings.matching_weight
        similarities = np.zeros((len(queries), len(self.gallery)), np.float32)
        if self.encoder is not None:
            embeddings = self.encoder.encode_unit_vectors(indexed_queries, self.encoder.text)
            cosines = (embeddings @ self._gallery_embeddings.T).cpu().numpy()
            similarities += (1 - matching_weight) * cosines
        if matching_weight:
            for row, query in enumerate(queries):
                weighted_query = WeightedQuery.from_text_graph(query, self._matcher)
                similarities[row] += matching_weight * self._index.score_images(weighted_query)
        return similarities
