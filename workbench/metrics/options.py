"""The evaluation protocols, and the options that change how predictions are scored."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from workbench.common.errors import WorkbenchError, check_count, resolve_choice

RECALL_CUTOFFS = (20, 50, 100)  # always reported
MAX_CUTOFF = 10_000  # matching keeps this many triplets of each image in memory
OVERLAPS = ("boxes", "masks")


@dataclass(frozen=True)
class Protocol:
    """The rules by which a benchmark scores predictions.

    Attributes:
        is_pooled: Whether a recall is pooled over all relations, and not averaged over images.
        is_one_to_one: Whether a prediction can match at most one ground-truth relation.
        has_unique_targets: Whether repeated ground-truth relations count once.
        predicates_per_pair: The number of each pair's predicates that are ranked. None is the
            graph constraint.
        counts_every_listed_triplet: Whether a triplet list is exempt from the graph constraint.
        max_triplets: The number of each image's triplets that any metric uses, if it is fixed.
        min_score: Only triplets with a higher score are ranked.
    """

    is_pooled: bool = False
    is_one_to_one: bool = False
    has_unique_targets: bool = False
    predicates_per_pair: int | None = None
    counts_every_listed_triplet: bool = False
    max_triplets: int | None = None
    min_score: float | None = None


ALL_PREDICATES = 1 << 30
PROTOCOLS = {
    "release": Protocol(),
    "vrd": Protocol(is_pooled=True, is_one_to_one=True, counts_every_listed_triplet=True),
    "oi": Protocol(is_pooled=True, predicates_per_pair=2, max_triplets=100, min_score=1e-5),
    "psg": Protocol(has_unique_targets=True),
    "hoi": Protocol(has_unique_targets=True, predicates_per_pair=ALL_PREDICATES),
}


@dataclass(frozen=True)
class EvaluationOptions:
    """Everything that determines the scores, apart from the predictions and the ground truth.

    Attributes:
        protocol: A key of `PROTOCOLS`.
        cutoffs: The values of K to report, in ascending order.
        predicates_per_pair: Replaces the protocol's value, unless it is None.
        relation_nms: Whether PE-Net's relation NMS chooses each pair's predicate.
        overlap: "boxes" or "masks": the regions whose IoU decides a match.
    """

    protocol: str = "release"
    cutoffs: tuple[int, ...] = RECALL_CUTOFFS
    predicates_per_pair: int | None = None
    relation_nms: bool = False
    overlap: str = "boxes"

    @classmethod
    def create(
        cls,
        protocol: str = "release",
        k: int | Iterable[int] | None = None,
        predicates_per_pair: int | None = None,
        relation_nms: bool = False,
        overlap: str = "boxes",
    ) -> Self:
        """Validate the arguments of `Evaluator` that have these names.

        Raises:
            WorkbenchError: A value is invalid, or two values conflict.
        """
        protocol = resolve_choice("protocol", protocol, PROTOCOLS)
        values = [k] if isinstance(k, str) or not isinstance(k, Iterable | None) else k
        cutoffs = {_parse_count("k", value) for value in (() if values is None else values)}
        if max(cutoffs, default=0) > MAX_CUTOFF:
            raise WorkbenchError(f"k must be at most {MAX_CUTOFF:,}; got {max(cutoffs):,}.")
        if predicates_per_pair is not None:
            predicates_per_pair = _parse_count("predicates_per_pair", predicates_per_pair)
        if predicates_per_pair == PROTOCOLS[protocol].predicates_per_pair:
            predicates_per_pair = None
        options = cls(
            protocol,
            tuple(sorted(cutoffs.union(RECALL_CUTOFFS))),
            predicates_per_pair,
            bool(relation_nms),
            resolve_choice("overlap", overlap, OVERLAPS),
        )
        if relation_nms and options.predicate_limit not in (None, 1):
            raise WorkbenchError(
                "relation_nms gives each pair one predicate, so it requires predicates_per_pair=1; "
                f"got protocol={protocol!r} and predicates_per_pair={predicates_per_pair}."
            )
        if options.overlap == "masks" and protocol != "psg":
            raise WorkbenchError(f"overlap='masks' requires protocol='psg'; got {protocol!r}.")
        return options

    @property
    def rules(self) -> Protocol:
        """The rules of `protocol`."""
        return PROTOCOLS[self.protocol]

    @property
    def predicate_limit(self) -> int | None:
        """The number of each pair's predicates that are ranked; None is the graph constraint."""
        return self.predicates_per_pair or self.rules.predicates_per_pair

    @property
    def depth(self) -> int:
        """The largest K, which is the number of triplets per image that a recall needs."""
        return self.cutoffs[-1]

    @property
    def label(self) -> str:
        """The protocol as tables name it, with each option that changes the metrics' meaning."""
        details = [self.overlap] if self.protocol == "psg" else []
        if count := self.predicates_per_pair:
            details.append(f"{count} predicate{'s' * (count > 1)} per pair")
        if self.relation_nms:
            details.append("relation NMS")
        return f"{self.protocol} ({', '.join(details)})" if details else self.protocol


def _parse_count(name: str, value: object) -> int:
    return check_count(name, int(value) if isinstance(value, np.integer) else value)
