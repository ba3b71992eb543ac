"""`Scores`: the result of an evaluation, its tables and its serialized forms."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.common.errors import WorkbenchError, resolve_choice
from workbench.common.fingerprints import compute_fingerprint
from workbench.common.ragged import Array
from workbench.data.vocabulary import normalize_spelling
from workbench.metrics.base import TOP_K
from workbench.metrics.open_images import SCORE_WEIGHTS
from workbench.metrics.options import EvaluationOptions
from workbench.metrics.precision import compute_calibration_error, compute_precision
from workbench.metrics.provenance import Provenance
from workbench.metrics.recall import COLUMN_BY_FAMILY, RelationRanks, compute_harmonic_mean

if TYPE_CHECKING:
    import pandas as pd

# The values without a K that `Scores.metrics` computes from its fields.
DERIVED_METRICS = ("mPCR", "precision", "F1", "zero_recall", "eCE", "score_wtd")
RECALL_NAME_PATTERN = re.compile(r"(\w+)@([1-9]\d{0,8})")


@dataclass(frozen=True, eq=False, repr=False)
class Scores:
    """The result of an evaluation. Index it by a metric's name, as in `scores["mR@100"]`.

    A recall can be indexed at any K, as in `scores["R@5"]`, even if `metrics` does not list it.

    Attributes:
        relations: The columns of `RelationRanks`, with one row per ground-truth relation.
        bins: The output of `compute_calibration_bins` for the top 100 predictions of each image.
        predicates: The predicate names, with the background first.
        about: The dataset, split, task, protocol, image count, model, method and seed.
        detection_map: Detection mAP in percent. None outside SGDet.
        warnings: Sentences that qualify the metrics.
        provenance: The model and the decision that were evaluated.
        has_zero_shot_list: Whether a given list defines zero-shot, and not the training data.
        extra_metrics: The values of the registered metrics that have no field of their own.
        options: The protocol and its options, which `about["protocol"]` names.
        predicate_groups: "head", "body" or "tail" for each predicate. Empty if unknown.
        predicate_metrics: Percentages for each predicate, by the metric's name.
        has_probabilities: Whether the triplet scores are probabilities, as eCE requires.
    """

    relations: dict[str, Array]
    bins: Array
    predicates: tuple[str, ...]
    about: dict[str, Any]
    detection_map: float | None = None
    warnings: list[str] = field(default_factory=list)
    provenance: Provenance = field(default_factory=Provenance)
    has_zero_shot_list: bool = False
    extra_metrics: dict[str, float] = field(default_factory=dict)
    options: EvaluationOptions = field(default_factory=EvaluationOptions)
    predicate_groups: tuple[str, ...] = ()
    predicate_metrics: dict[str, list[float]] = field(default_factory=dict)
    has_probabilities: bool = True

    def __getitem__(self, metric: str) -> float:
        if recall := self._parse_unlisted_recall(metric):
            self.check_cutoff(*recall)
            return self.relation_ranks.compute_family(*recall)
        return self.metrics[resolve_choice("metric", metric, self.metrics)]

    def __contains__(self, metric: str) -> bool:
        """Return whether `metric` was measured, at any K if it is a recall."""
        return metric in self.metrics or self._parse_unlisted_recall(metric) is not None

    def _parse_unlisted_recall(self, metric: str) -> tuple[str, int] | None:
        """Return the family and the K of a recall that can be computed but is not in `metrics`."""
        match = RECALL_NAME_PATTERN.fullmatch(str(metric))
        if not match or metric in self.metrics:
            return None
        families = {family.lower(): family for family in self.relation_ranks.list_families()}
        family = families.get(match[1].lower())
        return (family, int(match[2])) if family else None

    def check_cutoff(self, family: str, k: int) -> None:
        """Raise a `WorkbenchError` if the recall `family`@`k` needs triplets that were not kept."""
        options = self.options
        is_truncated = COLUMN_BY_FAMILY[family] == "ngR" or (
            options.predicate_limit not in (None, 1) and not options.rules.max_triplets
        )
        if is_truncated and k > options.depth:
            raise WorkbenchError(
                f"{family}@{k} needs more than the {options.depth} triplets per image that this "
                f"evaluation ranked. Evaluate again with k={k}."
            )

    def __repr__(self) -> str:
        values = ", ".join(f"{name} {self[name]:.1f}" for name in ("R@100", "mR@100", "F1"))
        warnings = "".join(f"\nWarning: {warning}" for warning in self.warnings)
        return f"Scores({self.caption}: {values}){warnings}"

    @cached_property
    def metrics(self) -> dict[str, float]:
        """Percentages by name. A metric with nothing to measure, as zR@K can be, is NaN."""
        metrics = self.relation_ranks.compute_metrics(self.options.cutoffs)
        metrics["precision"] = self.precision
        metrics["F1"] = compute_harmonic_mean(self.precision, metrics["R@100"])
        metrics["zero_recall"] = metrics.pop("zero_recall")  # result files list it after F1
        metrics["eCE"] = self.calibration_error
        if self.detection_map is not None:
            metrics["mAP"] = self.detection_map
        metrics |= self.extra_metrics
        if SCORE_WEIGHTS.keys() <= metrics.keys():
            metrics["score_wtd"] = sum(metrics[name] * x for name, x in SCORE_WEIGHTS.items())
        return metrics

    @cached_property
    def relation_ranks(self) -> RelationRanks:
        """`relations`, with the formulas of every recall."""
        is_pooled = self.options.rules.is_pooled
        return RelationRanks(self.relations, len(self.predicates), is_pooled, self.predicate_groups)

    @property
    def caption(self) -> str:
        """The dataset, split, image count, task and protocol, as one line."""
        template = "{dataset}, {split} split, {images:,} images, {task}, {protocol} protocol"
        return template.format(**self.about)

    @cached_property
    def target_fingerprint(self) -> str:
        """A hash of each ground-truth relation's image index and predicate name."""
        names = [normalize_spelling(name) for name in self.predicates]
        used_names = sorted({names[index] for index in np.flatnonzero(self.support)})
        predicates = np.searchsorted(used_names, names)[self.relations["predicate"]]
        return compute_fingerprint(
            used_names, self.relations["image"].astype(np.int64), predicates
        )[:8]

    @property
    def zero_shot_count(self) -> int:
        """The number of ground-truth relations that zero-shot recall is measured on."""
        return int(self.relations["zero_shot"].sum())

    @property
    def support(self) -> Array:
        """(R,) number of ground-truth relations of each predicate."""
        return self.relation_ranks.support

    @property
    def absent_predicates(self) -> list[str]:
        """The predicates that do not occur in the split, which no mean includes."""
        return [self.predicates[index] for index in np.flatnonzero(self.support == 0)[1:]]

    @property
    def precision(self) -> float:
        """The percentage of correct predictions among the top 100 of each image."""
        return compute_precision(self.bins)

    @property
    def calibration_error(self) -> float:
        """The expected calibration error (eCE) in percent; NaN unless `has_probabilities`."""
        return compute_calibration_error(self.bins) if self.has_probabilities else np.nan

    def compute_recall(self, k: int) -> float:
        """Compute R@K in percent, for any `k`."""
        self.check_cutoff("R", k)
        return self.relation_ranks.compute_recall(k)

    def compute_mean_recall(self, k: int) -> float:
        """Compute mR@K in percent, for any `k`."""
        self.check_cutoff("mR", k)
        return self.relation_ranks.compute_mean_recall(k)

    def compute_predicate_recalls(self, k: int) -> Array:
        """Compute the (R,) recall of each predicate in percent, with NaN for an absent one."""
        self.check_cutoff("R", k)
        return self.relation_ranks.compute_predicate_recalls(k)

    def per_predicate(self, k: int = TOP_K) -> "pd.DataFrame":
        """Tabulate the predicates that occur in the split, most frequent first.

        Returns:
            The columns "relations" (the ground-truth count), "recall" (at `k`), and those that
            were measured of "precision" and "average_precision" (in each image's top 100),
            "role_AP" and "group" (head, body or tail). The metrics are in percent.
        """
        import pandas as pd

        columns = {"relations": self.support.tolist(), **self._collect_predicate_columns(k)}
        table = pd.DataFrame(columns, pd.Index(self.predicates, name="predicate"))
        table = table[self.support > 0].sort_values("relations", ascending=False, kind="stable")
        return self._attach_warnings(table)

    def _collect_predicate_columns(self, k: int) -> dict[str, list[Any]]:
        columns = {"recall": self.compute_predicate_recalls(k).tolist(), **self.predicate_metrics}
        return columns | ({"group": list(self.predicate_groups)} if self.predicate_groups else {})

    def confusion(self) -> "pd.DataFrame":
        """Count the ground-truth relations by their predicate (rows) and the predicted one.

        The column "(none)" counts those whose pair is not among the top 100 predictions.
        """
        import pandas as pd

        size = len(self.predicates)
        keys = self.relations["predicate"] * size + self.relations["said"]
        counts = np.bincount(keys, minlength=size**2).reshape(size, size)
        rows = pd.Index(self.predicates[1:], name="true")
        columns = pd.Index(["(none)", *self.predicates[1:]], name="predicted")
        return self._attach_warnings(pd.DataFrame(counts[1:], rows, columns))

    def _attach_warnings(self, table: "pd.DataFrame") -> "pd.DataFrame":
        from workbench.metrics.annotated_frame import AnnotatedFrame

        annotated = AnnotatedFrame(table)
        if self.warnings:
            annotated.attrs["notes"] = [f"Warning: {warning}" for warning in self.warnings]
        return annotated

    def to_dict(self) -> dict[str, Any]:
        """Convert to JSON types: the metrics, `about`, the warnings and each predicate's values."""
        columns = {"count": self.support.tolist(), **self._collect_predicate_columns(TOP_K)}
        return {
            **{name: _replace_nan(value) for name, value in self.metrics.items()},
            **self.about,
            "zero_shot_relations": self.zero_shot_count,
            "warnings": list(self.warnings),
            "absent_predicates": self.absent_predicates,
            "per_predicate": {
                self.predicates[index]: {
                    name: _replace_nan(values[index]) for name, values in columns.items()
                }
                for index in np.flatnonzero(self.support)
            },
        }

    def to_arrays(self) -> dict[str, Any]:
        """Serialize every field as keyword arguments of `numpy.savez`, without pickled objects."""
        metadata = {
            "predicates": self.predicates,
            "about": self.about,
            "detection_map": self.detection_map,
            "warnings": self.warnings,
            "provenance": asdict(self.provenance),
            "has_zero_shot_list": self.has_zero_shot_list,
            "extra_metrics": self.extra_metrics,
            "options": asdict(self.options),
            "predicate_groups": self.predicate_groups,
            "predicate_metrics": self.predicate_metrics,
            "has_probabilities": self.has_probabilities,
        }
        return {"metadata": np.array(json.dumps(metadata)), "bins": self.bins, **self.relations}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "Scores":
        """Restore the scores that `to_arrays` serialized."""
        relations = dict(arrays)
        metadata = json.loads(relations.pop("metadata").item())
        bins = relations.pop("bins")
        metadata["predicates"] = tuple(metadata["predicates"])
        metadata["provenance"] = Provenance(**metadata["provenance"])
        metadata["predicate_groups"] = tuple(metadata.get("predicate_groups", ()))
        options = metadata.get("options", {"protocol": metadata["about"]["protocol"]})
        if "cutoffs" in options:
            options["cutoffs"] = tuple(options["cutoffs"])
        metadata["options"] = EvaluationOptions(**options)
        return cls(relations, bins, **metadata)


def _replace_nan(value: Any) -> Any:
    return None if isinstance(value, float) and np.isnan(value) else value
