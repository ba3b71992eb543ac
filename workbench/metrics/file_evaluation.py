"""`evaluate_predictions`: scores a predictions file from this workbench or from other code."""

import logging
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from workbench.common.errors import WorkbenchError, format_list, resolve_choice
from workbench.common.files import PathLike
from workbench.common.settings import TASKS
from workbench.data.dataset import Dataset
from workbench.data.graphs import SceneGraphs
from workbench.data.load import DataLike, load_dataset
from workbench.data.parsing.fields import add_error_context
from workbench.data.readers.psg_masks import BOXES_HINT, PanopticMasks
from workbench.decision.formats.json_format import PredictionsFile, read_predictions
from workbench.decision.formats.spool import SpooledPredictions
from workbench.decision.predictions import Predictions
from workbench.metrics.evaluator import Evaluator
from workbench.metrics.frequency_groups import count_training_predicates
from workbench.metrics.masks import build_overlap_function, compute_mask_ious
from workbench.metrics.matching import OverlapFunction
from workbench.metrics.options import EvaluationOptions
from workbench.metrics.provenance import Provenance
from workbench.metrics.scores import Scores
from workbench.metrics.zero_shot import ZeroShot

IMAGES_PER_UPDATE = 256
PAIRS_PER_UPDATE = 100_000
logger = logging.getLogger("workbench")


def evaluate_predictions(
    path: PathLike,
    data: DataLike,
    split: str = "test",
    task: str | None = None,
    nrf: float | None = None,
    protocol: str = "release",
    zero_shot: ZeroShot | None = None,
    *,
    k: int | Iterable[int] | None = None,
    predicates_per_pair: int | None = None,
    relation_nms: bool = False,
    overlap: str | None = None,
) -> Scores:
    """Score a predictions file, ranking each image's pairs in the file's order.

    An image that the file lacks scores 0. Everything that is filled in or ignored is logged, and
    is listed in the result's `warnings`.

    Args:
        path: A predictions file in the workbench's format, in SGB's or in Lu et al.'s.
        data: The dataset with the ground truth.
        split: The split to score.
        task: By default the file's task, or else the easiest that its boxes and labels allow.
        nrf: Drop each pair whose background score is at least this threshold.
        protocol: "release", "vrd", "oi", "psg" or "hoi", as for `Evaluator`.
        zero_shot: By default, the triplets that occur only in the test split.
        k: As for `Evaluator`.
        predicates_per_pair: As for `Evaluator`.
        relation_nms: As for `Evaluator`.
        overlap: "boxes" or "masks". By default, `protocol="psg"` matches by masks if the file has
            them.

    Raises:
        WorkbenchError: The file is invalid, has no image of the split, or does not fit the task.
    """
    options = EvaluationOptions.create(  # validates them before a large file is read
        protocol, k, predicates_per_pair, relation_nms, overlap or "boxes"
    )
    dataset = load_dataset(data)
    file = read_predictions(path, dataset.vocabulary)
    aligned = AlignedPredictions.from_file(file, dataset, split, task)
    has_masks = options.protocol == "psg" and bool(aligned.images.mask_offsets)
    evaluator = aligned.create_evaluator(
        zero_shot or ZeroShot(aligned.dataset.collect_seen_triplets()),
        protocol,
        nrf,
        k=options.cutoffs,
        predicates_per_pair=predicates_per_pair,
        relation_nms=relation_nms,
        overlap=overlap or ("masks" if has_masks else "boxes"),
    )
    masks = PanopticMasks.from_dataset(dataset) if evaluator.options.overlap == "masks" else None
    for targets, predictions in aligned.iterate_batches():
        overlaps = aligned.compare_masks(masks, targets, predictions.objects) if masks else None
        evaluator.update(targets, predictions.filter_pairs(nrf), overlaps)
    return evaluator.compute()


@dataclass(frozen=True, eq=False)
class AlignedPredictions:
    """The predictions of a file, aligned with the images of a split.

    Attributes:
        dataset: The dataset, converted to the file's label and predicate indices.
        targets: The ground truth of the split.
        images: The predictions for each image of `targets`. They are empty if the file lacks it.
        task: "predcls", "sgcls" or "sgdet".
        about: The labels of the scores, with "missing_images" and "notes".
        path: The predictions file.
        has_probabilities: Whether the scores of `images` are the file's probabilities.
    """

    dataset: Dataset
    targets: SceneGraphs
    images: SpooledPredictions
    task: str
    about: dict[str, Any]
    path: Path
    has_probabilities: bool = True

    @classmethod
    def from_file(
        cls, file: PredictionsFile, dataset: Dataset, split: str, task: str | None
    ) -> Self:
        """Align `file` with a split, and log each discrepancy. See `evaluate_predictions`."""
        path = file.path
        dataset = dataset.remap_labels(file.vocabulary, str(path))
        targets = dataset.split(split)
        file_names = dataset.get_file_names(split)
        images = file.select_images(targets, file_names)
        if not images:
            raise WorkbenchError(
                f"{path} has no image of the {split} split. It has "
                f"{format_list(file.images, 3) or 'none'}; "
                f"the split has {format_list(targets.ids, 3)}."
            )
        missing_ids = [image_id for image_id in targets.ids.tolist() if image_id not in images]
        has_boxes = np.array(
            [
                image_id in images and len(images.objects[image_id].boxes) > 0
                for image_id in targets.ids
            ]
        )
        task = task or file.task
        if images.is_triplet_list:
            task = _resolve_list_task(path, targets[has_boxes], images, task)
        elif not task:  # a record without boxes fits every task
            task = _infer_task(targets[has_boxes], images) if has_boxes.any() else "sgdet"
        task = resolve_choice("task", task, TASKS)
        for image in targets[~has_boxes]:
            images.add_image(_create_empty_predictions(image, task, file))

        notes = _format_notes(f"Not in {path}, and so scoring 0", missing_ids)
        # The split's images without a relation are not scored either, but need no warning.
        matched_ids = file.match_image_ids(dataset.split(split, unrelated=True), file_names)
        unmatched_ids = sorted(set(file.images) - set(matched_ids.values()))
        notes += _format_notes(f"In {path}, but not in the {split} split", unmatched_ids)
        if not file.has_probabilities:
            notes.append(
                f"The triplets of {path} have no probabilities, so their scores are shown as "
                "quantiles, and there is no eCE."
            )
        if task == "predcls" and not images.is_triplet_list:
            notes += _format_notes(
                f"Scored with the data's boxes and labels, which differ from those of {path}",
                _find_images_with_other_objects(path, targets, images),
            )
        else:
            notes += _format_notes(
                f"Without label scores in {path}, which count as 1", file.unscored_image_ids
            )
        notes += file.warnings
        for note in notes:
            logger.warning("%s", note)

        about: dict[str, Any] = {
            "dataset": dataset.title,
            "split": split.lower(),
            "model": path.stem,
        }
        if file.method:
            about["method"] = file.method
        about |= {"missing_images": missing_ids, "notes": notes}
        return cls(dataset, targets, images, task, about, path, file.has_probabilities)

    def create_evaluator(
        self,
        zero_shot: ZeroShot,
        protocol: str = "release",
        nrf: float | None = None,
        **options: Any,
    ) -> Evaluator:
        """Create an empty `Evaluator`, labelled for this file under the threshold `nrf`."""
        decision = {"method": self.about.get("method"), "nrf": nrf}
        return Evaluator(
            self.dataset.vocabulary,
            self.task,
            zero_shot,
            protocol,
            predicate_counts=count_training_predicates(self.dataset),
            warnings=[*self.dataset.warnings, *self.about["notes"]],
            provenance=Provenance(str(self.path.absolute()), decision=decision),
            has_probabilities=self.has_probabilities,
            **options,
            **self.about,
        )

    def iterate_batches(self) -> Iterator[tuple[SceneGraphs, Predictions]]:
        """Yield the ground truth and the predictions of consecutive batches of bounded size."""
        batch: list[Predictions] = []
        pair_count = 0
        for end, image_id in enumerate(self.targets.ids, start=1):
            batch.append(self.images[image_id])
            pair_count += len(batch[-1].pairs)
            is_full = len(batch) == IMAGES_PER_UPDATE or pair_count > PAIRS_PER_UPDATE
            if is_full or end == len(self.targets):
                yield self.targets[end - len(batch) : end], Predictions.concat(batch)
                batch = []
                pair_count = 0

    def compare_masks(
        self, masks: PanopticMasks, targets: SceneGraphs, predicted: SceneGraphs
    ) -> OverlapFunction:
        """Compute the IoUs of one batch's predicted masks with the ground-truth `masks`.

        Raises:
            WorkbenchError: A mask is missing or invalid.
        """
        ious = []
        counts = zip(targets.box_counts, predicted.box_counts, strict=True)
        for image_id, (target_count, box_count) in zip(targets.ids, counts, strict=True):
            predicted_masks = self.images.read_masks(image_id)
            if predicted_masks is None and not len(self.images[image_id].pairs):
                ious.append(np.zeros((target_count, box_count)))
                continue
            segments = masks.read_segments(image_id, target_count)
            with add_error_context(self.path, f"image {image_id}"):
                if not isinstance(predicted_masks, list) or len(predicted_masks) != box_count:
                    raise WorkbenchError(
                        f"masks must be a list with one mask for each of its {box_count} boxes. "
                        f"{BOXES_HINT}"
                    )
                ious.append(compute_mask_ious(*segments, predicted_masks))
        return build_overlap_function(targets, predicted, ious)


def _format_notes(description: str, image_ids: Collection[str]) -> list[str]:
    return [f"{description}: {format_list(image_ids)}."] if len(image_ids) else []


def _find_images_with_other_objects(
    path: Path, targets: SceneGraphs, images: SpooledPredictions
) -> list[str]:
    """Return the ids of the images whose boxes or labels PredCls replaces with different ones."""
    objects = SceneGraphs.concat([images.objects[image_id] for image_id in targets.ids])
    if not np.array_equal(objects.box_counts, targets.box_counts):
        return []  # the evaluator rejects these predictions
    is_moved = np.abs(objects.boxes - targets.boxes).max(1) > 1
    is_relabelled = objects.labels != targets.labels
    reordered_ids = targets.ids[targets.box_image_indices[is_moved & is_relabelled]]
    if len(reordered_ids):
        raise WorkbenchError(
            f"{path} does not list the boxes of image {reordered_ids[0]} in the data's order, "
            "which predcls requires. Score it as sgcls, which matches boxes by IoU."
        )
    image_indices = np.unique(targets.box_image_indices[is_moved | is_relabelled])
    return list(targets.ids[image_indices])


def _create_empty_predictions(image: SceneGraphs, task: str, file: PredictionsFile) -> Predictions:
    objects = image.replace_boxes([0], [], [], []) if task == "sgdet" else image
    scores = np.zeros((0, len(file.vocabulary.predicates)), np.float32)
    return Predictions(objects, np.zeros((0, 2), int), scores, scores[:, 0])


def _resolve_list_task(
    path: Path, targets: SceneGraphs, images: SpooledPredictions, task: str | None
) -> str:
    """Return `task`, or else the easiest that a triplet list allows, whose boxes have no order."""
    task = task and resolve_choice("task", task, TASKS)
    easiest_task = "predcls" if len(targets) else "sgdet"
    for image in targets if task != "sgdet" else ():
        objects = images.objects[image.ids[0]]
        is_same_box = np.abs(objects.boxes[:, None] - image.boxes).max(2) <= 1
        is_same_object = is_same_box & (objects.labels[:, None] == image.labels)
        if is_same_object.any(1).all():
            continue
        easiest_task = "sgcls" if is_same_box.any(1).all() else "sgdet"
        if task and TASKS.index(task) < TASKS.index(easiest_task):
            raise WorkbenchError(
                f"{path}, image {image.ids[0]}: {task} requires the annotated "
                f"{'labels' if easiest_task == 'sgcls' else 'boxes'}, and its triplets have "
                f"others. Score it as {easiest_task}."
            )
        if easiest_task == "sgdet":
            break
    return task or easiest_task


def _infer_task(targets: SceneGraphs, images: SpooledPredictions) -> str:
    """Return the easiest task that the predicted boxes and labels allow."""
    objects = SceneGraphs.concat([images.objects[image_id] for image_id in targets.ids])
    has_equal_counts = np.array_equal(targets.box_counts, objects.box_counts)
    if not (has_equal_counts and np.allclose(targets.boxes, objects.boxes, atol=1)):
        return "sgdet"
    return "predcls" if np.array_equal(targets.labels, objects.labels) else "sgcls"
