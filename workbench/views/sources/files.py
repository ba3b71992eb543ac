"""Stored predictions, from a file or from memory, as a prediction source."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from workbench.common.errors import WorkbenchError
from workbench.common.files import PathLike
from workbench.data.dataset import Dataset
from workbench.data.graphs import SceneGraphs
from workbench.data.vocabulary import Vocabulary
from workbench.decision.decision import Decision
from workbench.decision.formats.arrays import validate_image_records
from workbench.decision.formats.json_format import PredictionsFile, read_predictions
from workbench.decision.formats.spool import SpooledPredictions
from workbench.decision.predictions import Predictions
from workbench.metrics.evaluator import Evaluator
from workbench.metrics.file_evaluation import AlignedPredictions
from workbench.metrics.zero_shot import ZeroShot
from workbench.views.sources.base import ALL_SEEN, PredictionSource, remove_filters

StoredPredictions = PathLike | Predictions | Iterable[Predictions | Mapping[str, Any]]
IN_MEMORY_PATH = Path("predictions")  # names in-memory predictions in menus and messages


class FileSource(PredictionSource):
    """Stored predictions. They have no logits, so only the threshold and top K apply to them.

    Args:
        file: The predictions.
        dataset: The ground truth to score them against, if any.
        split: The split of `dataset`.
        images: Without `dataset`, the images to show. None uses the paths in `file`.
    """

    def __init__(
        self, file: PredictionsFile, dataset: Dataset | None, split: str, images: SceneGraphs | None
    ) -> None:
        super().__init__()
        self.label = file.path.stem
        self.split = split
        if dataset:
            self._aligned = AlignedPredictions.from_file(file, dataset, split, task=None)
            self.title = dataset.title
            self.vocabulary = self._aligned.dataset.vocabulary
            self.zero_shot = ZeroShot(self._aligned.dataset.collect_seen_triplets())
            self.task = self._aligned.task
            self.images = self.targets = self._aligned.targets
            self._predictions = self._aligned.images
        else:
            self.title = file.path.name
            self.vocabulary = file.vocabulary
            self.zero_shot = ALL_SEEN
            self.task = "sgdet"
            candidates = images or file.list_images()
            self._predictions = file.select_images(candidates)
            if not self._predictions:
                problem = "none of the images in photos=" if images else "no image"
                raise WorkbenchError(f"{file.path} has {problem}.")
            self.images = candidates[[image_id in self._predictions for image_id in candidates.ids]]
        has_background = all(
            predictions.background is not None for predictions in self._predictions.values()
        )
        self.controls = frozenset(["nrf"] if has_background else [])

    def check_decision(self, decision: Decision) -> None:
        """Reject effects and adjustments, and a threshold without factual background scores."""
        if remove_filters(decision) != Decision():
            raise WorkbenchError(
                "Stored predictions support only nrf and top. Effects and adjustments need a run."
            )
        if "nrf" not in self.controls:
            for predictions in self._predictions.values():
                predictions.filter_pairs(decision.nrf)  # raises for any threshold

    def predict_image(self, image_id: str, decision: Decision) -> Predictions:
        """Return the stored predictions of an image, which do not depend on `decision`."""
        return self._prepare_predictions(self.images[image_id], self._predictions[image_id])

    def _prepare_predictions(self, targets: SceneGraphs, predictions: Predictions) -> Predictions:
        if predictions.background is None:
            background = np.full(len(predictions.pairs), np.nan, np.float32)
            predictions = replace(predictions, background=background)
        if not len(self.targets):
            return predictions
        return self._create_evaluator(Decision()).prepare_predictions(targets, predictions)

    def iterate_predictions(self, decision: Decision) -> Iterator[tuple[SceneGraphs, Predictions]]:
        """Yield batches of `targets` and their predictions, which do not depend on `decision`."""
        for targets, predictions in replace(self._aligned, targets=self.targets).iterate_batches():
            yield targets, self._prepare_predictions(targets, predictions)

    def _create_evaluator(self, decision: Decision, protocol: str = "release") -> Evaluator:
        return self._aligned.create_evaluator(self.zero_shot, protocol, nrf=decision.nrf)


def read_stored_predictions(
    source: StoredPredictions, vocabulary: Vocabulary | None
) -> PredictionsFile:
    """Read a predictions file, or spool predictions from memory.

    Args:
        source: A path, `Predictions`, or an iterable of `Predictions` or of a dict per image.
        vocabulary: The names for predictions that have only indices.
    """
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.is_file() and path.suffix != ".pth":
            return read_predictions(path, vocabulary)
    elif isinstance(source, Iterable):
        if vocabulary is None:
            raise WorkbenchError("Predictions in memory have no vocabulary. Give data=, or a run.")
        images = SpooledPredictions()
        for image in _iterate_images(source, vocabulary):
            image_id = image.objects.ids[0]
            if image_id in images:
                raise WorkbenchError(f"The predictions have the image {image_id} twice.")
            images.add_image(image)
        return PredictionsFile(IN_MEMORY_PATH, images, {}, vocabulary)
    raise WorkbenchError(
        f"The views take runs or predictions, not {source!r}. Open a run with wb.Run(path)."
    )


def _iterate_images(items: Iterable[Any], vocabulary: Vocabulary) -> Iterator[Predictions]:
    """Yield each image. `Predictions` keep their pair order; a dict is validated and sorted."""
    for is_predictions, group in groupby(items, lambda item: isinstance(item, Predictions)):
        if is_predictions:
            for batch in group:
                _check_vocabulary(batch, vocabulary)
                yield from batch
        else:
            yield from map(Predictions.sort_pairs, validate_image_records(group, vocabulary))


def _check_vocabulary(batch: Predictions, vocabulary: Vocabulary) -> None:
    max_label = batch.objects.labels.max(initial=0)
    column_count = batch.predicate_scores.shape[1]
    if max_label >= len(vocabulary.classes) or column_count != len(vocabulary.predicates):
        raise WorkbenchError(
            "The predictions have other classes or predicates than the data: labels up to "
            f"{max_label} and {column_count} score columns, where the data has labels up to "
            f"{len(vocabulary.classes) - 1} and needs {len(vocabulary.predicates)} columns."
        )
