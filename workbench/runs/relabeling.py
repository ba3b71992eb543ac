"""IETrans (Zhang et al., ECCV 2022): relabeling of the training set by a trained PredCls model.

This module imports only names that `workbench` exports, so it is also an example of a transform.
M is the relation count, P the pair count and R the predicate count.
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from workbench.common.errors import WorkbenchError
from workbench.common.settings import Settings
from workbench.data.dataset import Dataset
from workbench.data.graphs import SceneGraphs
from workbench.data.transforms import DatasetTransform
from workbench.data.vocabulary import Vocabulary
from workbench.evidence.evidence import Evidence
from workbench.runs.run import Run
from workbench.runs.training.train import train_once

Array = NDArray[Any]
Fraction = Annotated[float, Field(ge=0, le=1)]
# The teacher is the run's own model, trained for PredCls without any debiasing.
TEACHER_SETTINGS: dict[str, Any] = {
    "task": "predcls",
    "loss": "ce",
    "select_by": "R@100",
    "resample": False,
    "x_only": False,
    "auxiliary_tau": None,
    "pair_sampler": None,
    "image_sampler": None,
    "transforms": (),
    "auxiliary_losses": (),
    "open_vocabulary": None,
}


class Candidates(NamedTuple):
    """The K unannotated pairs that external transfer can label.

    Attributes:
        relations: (K, 3) subject row, object row and best permitted predicate.
        background_probabilities: (K,) among the background and the permitted predicates.
    """

    relations: Array
    background_probabilities: Array


class IETrans(DatasetTransform):
    """Relabels general predicates as specific ones, and labels unannotated pairs.

    Args:
        settings: See `DatasetTransform`.
        device: See `DatasetTransform`.
        internal: k_I, the fraction of each pool of general relations that is relabeled.
        external: k_E, the fraction of the candidate pairs that is considered for a label.
        frequent: The fraction of the predicates, most frequent first, that no new relation gets.
        teacher: The run that scores the pairs. None trains the run's model with cross-entropy.
    """

    def __init__(
        self,
        settings: Settings,
        device: torch.device,
        *,
        internal: Fraction = 0.7,
        external: Fraction = 1.0,
        frequent: Fraction = 0.3,
        teacher: Path | None = None,
    ) -> None:
        super().__init__(settings, device)
        self.internal = internal
        self.external = external
        self.frequent = frequent
        self.teacher = teacher

    def transform_graphs(self, graphs: SceneGraphs, vocabulary: Vocabulary) -> SceneGraphs:
        """Apply both transfers. Each reads only the original labels."""
        probabilities, candidates = self._score_pairs(graphs, vocabulary)
        relations = graphs.relations.copy()
        is_scored = probabilities.any(1)  # a relation of a box with itself has no score
        relations[is_scored, 2] = transfer_internally(
            graphs.triplets[is_scored], probabilities[is_scored], self.internal
        )
        counts = np.bincount(graphs.relations[:, 2], minlength=len(vocabulary.predicates))
        additions = transfer_externally(candidates, counts, self.external, self.frequent)
        relations = np.concatenate([relations, additions])
        order = graphs.box_image_indices[relations[:, 0]].argsort(kind="stable")
        return replace(graphs, relations=relations[order])

    def _open_teacher(self, dataset: Dataset) -> Run:
        if self.teacher:
            return Run(self.teacher, dataset, device=self.device, task="predcls")
        if self.settings.features == "paper" and not self.settings.detector:
            raise WorkbenchError(
                "IETrans cannot train a teacher with paper features and detector=None. Name a "
                "trained model, such as that of --init, with --set ietrans.teacher=RUN."
            )
        settings = self.settings.to_dict() | TEACHER_SETTINGS
        if self.settings.model == "px2graph":  # it scores only the pairs that it proposes
            inherited_names = ("seed", "epochs", "steps", "word_vectors")
            settings = {name: settings[name] for name in inherited_names}
            settings["features"] = "layout"
        return train_once(dataset, self.cache_directory, device=self.device, **settings)

    def _score_pairs(self, graphs: SceneGraphs, vocabulary: Vocabulary) -> tuple[Array, Candidates]:
        """Return the teacher's (M, R) foreground softmax of the relations, and its candidates."""
        teacher = self._open_teacher(Dataset("training images", vocabulary, {"train": graphs}))
        class_map, predicate_map = vocabulary.compute_index_maps(teacher.vocabulary, "The teacher")
        permitted_predicates = PermittedPredicates(graphs.triplets, vocabulary)
        probabilities, new_relations, background_probabilities = [], [], []
        first_image = 0
        for evidence in teacher.record(graphs.remap_labels(class_map, predicate_map)):
            batch = graphs[first_image : first_image + len(evidence.objects)]
            logits, logits_without_prior = _compute_logits(evidence, predicate_map)
            pair_rows = np.full((len(batch.boxes), batch.box_counts.max()), -1)
            pair_rows[_locate_pairs(batch, evidence.pairs)] = np.arange(len(evidence.pairs))
            rows = pair_rows[_locate_pairs(batch, batch.relations)]

            foreground = np.zeros((len(rows), len(predicate_map)), np.float32)
            foreground[rows >= 0, 1:] = logits[rows[rows >= 0], 1:].softmax(1).numpy()
            probabilities.append(foreground)

            is_candidate = _test_overlaps(batch.boxes, evidence.pairs)
            is_candidate[rows[rows >= 0]] = False
            pairs = evidence.pairs[is_candidate]
            is_permitted = permitted_predicates.look_up(batch.labels[pairs])
            found = label_candidates(pairs, logits_without_prior[is_candidate], is_permitted)
            found.relations[:, :2] += graphs.box_offsets[first_image]
            new_relations.append(found.relations)
            background_probabilities.append(found.background_probabilities)
            first_image += len(batch)
        candidates = Candidates(*map(np.concatenate, (new_relations, background_probabilities)))
        return np.concatenate(probabilities), candidates


class PermittedPredicates:
    """The predicates that each pair of classes has among (M, 3) annotated `triplets`."""

    def __init__(self, triplets: Array, vocabulary: Vocabulary) -> None:
        self.class_count = len(vocabulary.classes)
        self.keys, rows = np.unique(self._compute_keys(triplets), return_inverse=True)
        self.table = np.zeros((len(self.keys), len(vocabulary.predicates)), bool)
        self.table[rows, triplets[:, 2]] = True

    def look_up(self, pair_labels: Array) -> Array:
        """Return the (P, R) mask of the predicates for (P, 2) subject and object classes."""
        keys = self._compute_keys(pair_labels)
        rows = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return self.table[rows] & (self.keys[rows] == keys)[:, None]

    def _compute_keys(self, labels: Array) -> Array:
        return labels[:, 0] * self.class_count + labels[:, 1]


def transfer_internally(triplets: Array, probabilities: Array, fraction: float) -> Array:
    """Move relations from general predicates to the specific ones that the teacher confuses.

    The attraction of a triplet is its fraction of its predicate's relations. Within one pair of
    classes, q is a source for r if the teacher ranks q above r on the relations of r, and q has the
    lower attraction. Of all relations of the sources, the `fraction` with the highest probability
    of r becomes r. A relation that several predicates select gets the most attractive one.

    Args:
        triplets: (M, 3) subject class, object class and predicate.
        probabilities: (M, R) softmax over the foreground predicates; column 0 is unused.
        fraction: k_I.

    Returns:
        The (M,) new predicates.
    """
    predicates = triplets[:, 2]
    predicate_counts = np.bincount(predicates)
    result = predicates.copy()
    order = np.lexsort(triplets[:, :2].T)
    group_starts = np.flatnonzero(np.diff(triplets[order, :2], axis=0).any(1)) + 1
    for rows in np.split(order, group_starts):
        present, counts = np.unique(predicates[rows], return_counts=True)
        attractions = counts / predicate_counts[present]
        # In order of increasing precedence, so that a later assignment wins.
        for index in np.lexsort([-present, attractions])[1:]:
            target = present[index]
            totals = probabilities[rows[predicates[rows] == target]].sum(0)
            if not totals[target]:  # the teacher had no example of it
                continue
            is_source = (totals[present] > totals[target]) & (attractions < attractions[index])
            pool = rows[np.isin(predicates[rows], present[is_source])]
            ranking = np.argsort(-probabilities[pool, target], kind="stable")
            result[pool[ranking[: _count_fraction(fraction, len(pool))]]] = target
    return result


def label_candidates(pairs: Array, logits: torch.Tensor, is_permitted: Array) -> Candidates:
    """Give each pair its best permitted predicate. A pair without one is no candidate.

    Args:
        pairs: (P, 2) subject and object rows.
        logits: (P, R), and -inf for the predicates that the teacher cannot predict.
        is_permitted: (P, R) bool; column 0 is ignored.
    """
    is_excluded = torch.from_numpy(~is_permitted)
    is_excluded[:, 0] = False
    logits = logits.masked_fill(is_excluded, -torch.inf)
    best_logits, best_columns = logits[:, 1:].max(1)
    has_predicate = best_logits.isfinite().numpy()
    relations = np.column_stack([pairs, best_columns.numpy() + 1])
    return Candidates(relations[has_predicate], logits.softmax(1)[:, 0].numpy()[has_predicate])


def transfer_externally(
    candidates: Candidates, predicate_counts: Array, fraction: float, frequent_fraction: float
) -> Array:
    """Select the candidates that become relations.

    Args:
        candidates: Those of the whole training set.
        predicate_counts: (R,) annotated relation counts.
        fraction: k_E. The candidates with the lowest background probability are considered.
        frequent_fraction: A candidate is discarded if its predicate is in this fraction of the
            most frequent ones. It does not get its second best.

    Returns:
        (K, 3) subject row, object row and predicate.
    """
    ranking = candidates.background_probabilities.argsort(kind="stable")
    relations = candidates.relations[np.sort(ranking[: _count_fraction(fraction, len(ranking))])]
    by_frequency = np.argsort(-predicate_counts[1:], kind="stable") + 1
    frequent = by_frequency[: _count_fraction(frequent_fraction, len(by_frequency))]
    return relations[~np.isin(relations[:, 2], frequent)]


def _count_fraction(fraction: float, count: int) -> int:
    return math.floor(round(fraction * count, 6))  # 0.7 * 90 is below 63 in floating point


def _compute_logits(evidence: Evidence, predicate_map: Array) -> list[torch.Tensor]:
    """Return the (P, R) logits with and without the frequency prior, if the model separates it."""
    without_prior = evidence
    if evidence.fusion:
        zeros = torch.zeros_like(evidence.branch("prior"))
        without_prior = replace(evidence, branches=evidence.branches | {"prior": zeros})
    is_untrained = torch.from_numpy(evidence.untrained)
    return [
        variant.factual().masked_fill(is_untrained, -torch.inf)[:, predicate_map]
        for variant in (evidence, without_prior)
    ]


def _locate_pairs(graphs: SceneGraphs, pairs: Array) -> tuple[Array, Array]:
    """Return each pair's subject row, and the index of its object within the image."""
    subjects, objects = pairs[:, 0], pairs[:, 1]
    return subjects, objects - graphs.box_offsets[graphs.box_image_indices[objects]]


def _test_overlaps(boxes: Array, pairs: Array) -> Array:
    """Return whether the boxes of each of (P, 2) pairs intersect. Both corners are inside a box."""
    subjects, objects = boxes[pairs.T]
    starts = np.maximum(subjects[:, :2], objects[:, :2])
    ends = np.minimum(subjects[:, 2:], objects[:, 2:])
    return (starts <= ends).all(1)
