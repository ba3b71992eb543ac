"""The metrics on seeded random predictions, against their literal definitions and identities."""

import pickle
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.support import reference_metrics as reference
from tests.support.reference_metrics import PERSON, PERSON_VOCABULARY, generate_detections
from workbench.metrics.options import PROTOCOLS

pytestmark = pytest.mark.parametrize("seed", range(4))


def create_evaluator(**options):
    zero_shot = wb.ZeroShot(np.zeros((0, 3)))
    counts = np.array([0, 85, 9, 5, 1])
    return wb.Evaluator(PERSON_VOCABULARY, "sgdet", zero_shot, predicate_counts=counts, **options)


def evaluate(targets, predictions, **options):
    evaluator = create_evaluator(**options)
    evaluator.update(targets, predictions)
    return evaluator.compute()


def get_predicate(triplet):
    return triplet.predicate


def require_labels(compute_overlap):
    return lambda first, second: compute_overlap(first, second) * (first.labels == second.labels)


def average_by(keys, values):
    """Return the mean over the distinct keys of each one's mean value."""
    groups = defaultdict(list)
    for key, value in zip(keys, values, strict=True):
        groups[key].append(value)
    return np.mean([np.mean(group) for group in groups.values()])


def find_best_box(targets, image, label, box):
    """Return the row of the same-class ground-truth box that `box` overlaps most, or None."""
    rows = np.flatnonzero((targets.box_image_indices == image) & (targets.labels == label))
    ious = {row: reference.compute_iou(targets.boxes[row].tolist(), box) for row in rows}
    return max((row for row in rows if ious[row] >= 0.5), key=ious.get, default=None)


def test_open_images_metrics_equal_their_definitions(seed):
    targets, predictions = generate_detections(seed)
    scores = evaluate(targets, predictions, protocol="oi")
    relations = reference.list_targets(targets)
    detections = reference.list_predictions(predictions, 2, 100)
    counts = Counter(map(get_predicate, relations))
    overlaps = {"rel": reference.compute_relation_iou, "phr": reference.compute_phrase_iou}
    for name, compute_overlap in overlaps.items():
        values = reference.compute_average_precisions(
            relations, detections, get_predicate, require_labels(compute_overlap)
        )
        expected = sum(values[key] * count for key, count in counts.items()) / len(relations)
        assert 0 < scores[f"wmAP_{name}"] == pytest.approx(expected)
    top = reference.list_predictions(predictions, 2, 50)
    recall = np.mean([reference.is_found(relation, top) for relation in relations])
    assert scores["R@50"] == pytest.approx(100 * recall)


def test_interaction_metrics_equal_their_definitions(seed):
    targets, predictions = generate_detections(seed, image_count=4)
    scores = evaluate(targets, predictions, protocol="hoi")
    relations = sorted({x for x in reference.list_targets(targets) if x.labels[0] == PERSON})
    detections = reference.list_predictions(predictions, None, np.inf)
    detections = [x for x in detections if x.labels[0] == PERSON]

    def compute_role_overlap(detection, target):
        row = find_best_box(targets, detection.image, PERSON, detection.boxes[0])
        is_assigned = row is not None and tuple(targets.boxes[row].tolist()) == target.boxes[0]
        return reference.compute_relation_iou(detection, target) * is_assigned

    roles = reference.compute_average_precisions(
        relations, detections, get_predicate, compute_role_overlap
    )
    assert 0 < scores["role_mAP"] == pytest.approx(np.mean([*roles.values()]))
    interactions = reference.compute_average_precisions(
        relations, detections, lambda x: (x.predicate, x.labels), reference.compute_relation_iou
    )
    assert scores["interaction_mAP"] == pytest.approx(np.mean([*interactions.values()]))


def test_recalls_at_any_k_and_predicate_count_equal_their_definitions(seed):
    targets, predictions = generate_detections(seed)
    relations = reference.list_targets(targets)
    for count, k in (1, 9), (2, 33), (3, 150):
        scores = evaluate(targets, predictions, k=k, predicates_per_pair=count)
        top = reference.list_predictions(predictions, count, k)
        for family, ignores_predicate in ("R", False), ("pair_R", True):
            found = [reference.is_found(x, top, ignores_predicate) for x in relations]
            expected = 100 * average_by([x.image for x in relations], found)
            assert scores.metrics[f"{family}@{k}"] == pytest.approx(expected)


def test_predicate_precision_and_ap_equal_their_definitions(seed):
    targets, predictions = generate_detections(seed)
    table = evaluate(targets, predictions).per_predicate()
    relations = reference.list_targets(targets)
    top = reference.list_predictions(predictions, 1, 100)
    values = reference.compute_average_precisions(
        relations, top, get_predicate, require_labels(reference.compute_relation_iou)
    )
    for predicate, value in values.items():
        row = table.loc[PERSON_VOCABULARY.predicates[predicate]]
        hits = [reference.is_found(x, relations) for x in top if x.predicate == predicate]
        assert row["precision"] == pytest.approx(100 * np.mean(hits))
        assert row["average_precision"] == pytest.approx(value)


def test_predicate_rank_equals_its_definition(seed):
    targets, predictions = generate_detections(seed)
    predicates_by_pair = defaultdict(dict)
    for x in reference.list_predictions(predictions, None, np.inf):
        ends = zip(x.labels, x.boxes, strict=True)
        pair = tuple(find_best_box(targets, x.image, label, box) for label, box in ends)
        predicates_by_pair[pair][x.predicate] = None
    groups, ranks = [], []
    for subject, target, predicate in set(map(tuple, targets.relations.tolist())):
        if listed := [*predicates_by_pair[subject, target]]:
            groups.append((targets.box_image_indices[subject], predicate))
            ranks.append(listed.index(predicate))
    expected = average_by(groups, ranks)
    assert evaluate(targets, predictions)["predicate_rank"] == pytest.approx(expected)


def test_ceilings_are_the_recalls_of_an_exhaustive_ranking(seed):
    targets, predictions = generate_detections(seed)
    objects = predictions.objects
    # With self-pairs, one box can be both ends of a relation between two overlapping objects.
    pairs = np.argwhere(objects.box_image_indices[:, None] == objects.box_image_indices)
    exhaustive = wb.Predictions(objects, pairs, np.full((len(pairs), 5), 0.2, np.float32), None)
    scores = evaluate(targets, exhaustive, k=1000)
    assert scores["R_ceiling"] == pytest.approx(scores["ngR@1000"])
    assert scores["mR_ceiling"] == pytest.approx(scores["ngmR@1000"])
    boxes = zip(targets.box_image_indices, targets.labels, targets.boxes.tolist(), strict=True)
    detected = [find_best_box(objects, *box) is not None for box in boxes]
    assert scores["detector_recall"] == pytest.approx(100 * np.mean(detected))


def test_mean_recall_is_the_weighted_mean_of_the_groups(seed):
    scores = evaluate(*generate_detections(seed))
    sizes = scores.per_predicate()["group"].value_counts()
    total = sum(size * scores[f"{group}_mR@50"] for group, size in sizes.items())
    assert total / sizes.sum() == pytest.approx(scores["mR@50"])


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_batches_ranks_and_storage_do_not_change_the_scores(seed, protocol):
    targets, predictions = generate_detections(seed)
    # Images without relations or without predictions must merge too.
    targets = replace(targets, relations=targets.relations[targets.relation_image_indices != 2])
    predictions = predictions.select_pairs(predictions.pair_image_indices != 3)
    expected = evaluate(targets, predictions, protocol=protocol, k=7)
    merged = create_evaluator(protocol=protocol, k=7)
    for images in slice(0, 2), slice(2, 3), slice(3, 4), slice(4, None):
        shard = merged.create_empty_copy()
        shard.update(targets[images], predictions[images])
        merged.state.merge_state(pickle.loads(pickle.dumps(shard.state)))
    restored = wb.Scores.from_arrays(merged.compute().to_arrays())
    assert restored.metrics == pytest.approx(expected.metrics, nan_ok=True)
    assert restored.per_predicate().equals(expected.per_predicate())
    assert restored.options == expected.options
    assert expected["R@20"] <= expected["pair_R@20"] <= expected["R_ceiling"]
