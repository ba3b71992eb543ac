"""Platt scaling of relation scores, fitted on validation data."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from workbench.common.cache import CacheDirectory
from workbench.common.errors import WorkbenchError
from workbench.common.files import get_cache_root, read_json, write_json
from workbench.common.fingerprints import compute_fingerprint
from workbench.common.ragged import Array
from workbench.common.settings import DETECTION_SETTINGS, INTERVENTION_SETTINGS
from workbench.data.graphs import SceneGraphs
from workbench.decision.cleanup import remove_duplicates
from workbench.decision.decision import Decision, check_decisions
from workbench.decision.predictions import Predictions
from workbench.metrics.matching import Matches
from workbench.runs.run import DEFAULT_DECISION, Run
from workbench.runs.storage.checkpoints import (
    SHIPPED_MODEL_PATH,
    compute_weights_digest,
    get_writable_directory,
)
from workbench.runs.storage.metadata import TUNING_DIRECTORY

CANDIDATE_PAIR_COUNT = 100  # per image, before redundant relations are removed
MIN_EXAMPLE_COUNT = 10  # of correct relations, and of incorrect ones
MIN_SCORE = 1e-30


@dataclass(frozen=True)
class Calibration:
    """Maps a ranking score s to the probability sigmoid(slope * ln(s) + bias).

    It is the probability that an annotator of the validation data lists the relation. Annotations
    are incomplete, so a relation is true more often than that.

    Attributes:
        slope: Positive, so that the ranking is unchanged.
        bias: The log odds at a score of 1.
        dataset: The title of the dataset whose validation split it was fitted on.
        image_count: The number of images that it was fitted on.
    """

    slope: float
    bias: float
    dataset: str
    image_count: int

    def compute_probabilities(self, scores: Array) -> Array:
        """Return the (P,) probabilities of (P,) ranking scores."""
        logits = self.slope * _compute_log_scores(scores) + self.bias
        return np.exp(-np.logaddexp(0, -logits))


# By task and method name. docs/model-card.md has the commands that print these numbers.
SHIPPED_CALIBRATIONS = {
    ("sgdet", "baseline"): Calibration(0.495, -0.069, "vrd-photos", 66),
    ("predcls", "baseline"): Calibration(0.592, 0.051, "vrd", 378),
}


def calibrate(run: Run, decision: Decision = DEFAULT_DECISION) -> Calibration:
    """Fit the scores that `predict` displays to the validation split, and store the result.

    It applies to the run's task and detector settings, and to `decision` with any `top` and `nrf`.
    It changes no prediction file and no metric.

    Args:
        run: The model, with the data that has the validation split.
        decision: The decision whose scores are fitted.

    Raises:
        WorkbenchError: If the split has too few correct or incorrect relations, or if higher scores
            are not more often correct.
    """
    from workbench.runs.refit import fit_logistic_regression  # scipy is slow to import

    check_decisions([decision])
    run.check_split("val")
    targets, task = run.split("val"), run.settings.task
    scores, is_correct = [], []
    for batch in run.predict(targets, replace(decision, nrf=None, top=CANDIDATE_PAIR_COUNT)):
        for image in batch:
            distinct, _ = remove_duplicates(image, task, run.vocabulary.classes)
            scores.append(distinct.triplet_scores)
            is_correct.append(find_correct_relations(targets[image.objects.ids[0]], distinct))
    labels = np.concatenate([np.zeros(0, bool), *is_correct])
    prefix = f"The scores cannot be calibrated on the validation split of {run.dataset.title}"
    if min(labels.sum(), (~labels).sum()) < MIN_EXAMPLE_COUNT:
        raise WorkbenchError(
            f"{prefix}: {labels.sum()} of {len(labels)} predicted relations are correct, and the "
            f"fit requires {MIN_EXAMPLE_COUNT} correct and {MIN_EXAMPLE_COUNT} incorrect ones."
        )
    log_scores = _compute_log_scores(np.concatenate(scores))
    slope, bias = fit_logistic_regression(log_scores[:, None], labels).round(3).tolist()
    if not (slope > 0 and math.isfinite(bias)):
        raise WorkbenchError(f"{prefix}: higher scores are not more often correct.")
    calibration = Calibration(slope, bias, run.dataset.title, len(targets))
    key = _compute_key(run, task, decision)
    with _open_store(get_writable_directory(run.path)).write_entry(key) as path:
        write_json(path, asdict(calibration))
    return calibration


def find_correct_relations(targets: SceneGraphs, predictions: Predictions) -> Array:
    """Return (P,) bool: whether each pair's labels, boxes and best predicate match a target."""
    matches = Matches.from_graphs(targets, predictions.graphs)
    is_correct = np.zeros(len(predictions.pairs), bool)
    is_correct[matches.prediction_indices[matches.is_predicate_correct]] = True
    return is_correct


def find_calibration(run: Run, task: str, decision: Decision) -> Calibration | None:
    """Return the stored or shipped calibration of `decision` in `task`, if there is one."""
    key = _compute_key(run, task, decision)
    for root_directory in get_writable_directory(run.path), run.path, get_cache_root():
        if calibration := _open_store(root_directory).read_entry(key, _read_calibration):
            return calibration
    stored_settings = run.metadata.settings
    has_shipped_settings = all(
        getattr(run.settings, name) == getattr(stored_settings, name)
        for name in _list_relevant_settings(task, decision)
    )
    if run.path != SHIPPED_MODEL_PATH or not has_shipped_settings:
        return None
    return SHIPPED_CALIBRATIONS.get((task, replace(decision, nrf=None).format_name()))


def _list_relevant_settings(task: str, decision: Decision) -> list[str]:
    detection_names = DETECTION_SETTINGS if task == "sgdet" else ()
    return [*detection_names, *(INTERVENTION_SETTINGS if decision.effect != "none" else ())]


def _compute_key(run: Run, task: str, decision: Decision) -> str:
    settings = [getattr(run.settings, name) for name in _list_relevant_settings(task, decision)]
    fields = replace(decision, nrf=None, top=None).format_name(), Decision(decision.effect)
    model_key = compute_fingerprint("calibration", compute_weights_digest(run.path))
    return f"{model_key}-{compute_fingerprint(task, settings, *fields)}"


def _open_store(root_directory: Path) -> CacheDirectory:
    return CacheDirectory(root_directory / TUNING_DIRECTORY, ".json")


def _read_calibration(path: Path) -> Calibration:
    return read_json(path, Calibration)


def _compute_log_scores(scores: Array) -> Array:
    return np.log(scores.astype(float).clip(min=MIN_SCORE))
