"""Worked examples of the protocols and their options."""

import json
from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.support.builders import (
    BOXES,
    HAT,
    HORSE,
    MAN,
    ON,
    RIDING,
    VOCABULARY,
    WEARING,
    build_predictions,
    build_scene,
)
from tests.support.paths import CASES_DIRECTORY
from tests.support.reference_metrics import PERSON_VOCABULARY
from workbench.common import ragged
from workbench.data.readers.vg150 import load_standard_vocabulary
from workbench.metrics.frequency_groups import assign_frequency_groups


def evaluate(*images, task="predcls", vocabulary=VOCABULARY, **options):
    evaluator = wb.Evaluator(vocabulary, task, wb.ZeroShot(np.zeros((0, 3))), **options)
    for targets, predictions in images:
        evaluator.update(targets, predictions)
    return evaluator.compute()


def build_rows(objects, scores_by_pair):
    """Return predictions from each pair's scores, with the background first."""
    scores = np.array(list(scores_by_pair.values()), np.float32)
    return wb.Predictions(objects, np.array(list(scores_by_pair)), scores, scores[:, 0])


def test_open_images_example():
    boxes = {"boxes": [*BOXES, [26, 0, 29, 9]], "labels": [MAN] * 4}
    holds = RIDING
    first = build_scene([(0, 1, ON), (0, 2, ON), (0, 2, holds)], **boxes)
    second = build_scene([(0, 1, ON)], "b", **boxes)
    rows = {(0, 3): [0, 0.9, 0, 0], (0, 2): [0, 0.6, 0.3, 0], (1, 2): [0, 0, 0.5, 0]}
    scores = evaluate(
        (first, build_rows(first, rows)),
        (second, build_rows(second, {(0, 1): [0, 0.7, 0, 0]})),
        task="sgdet",
        protocol="oi",
    )
    expected = {"wmAP_rel": 45.833, "wmAP_phr": 100, "R@50": 75, "score_wtd": 73.333}
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=0.001)
    assert scores.per_predicate()["average_precision"].tolist() == pytest.approx([400 / 9, 50])
    assert list(wb.compare([scores])) == ["R@50", "mR@50", "wmAP_rel", "wmAP_phr", "score_wtd"]


def test_open_images_ap_needs_an_iou_above_one_half_and_recall_does_not():
    targets = build_scene([(0, 1, ON)])
    halved = build_scene([], boxes=[BOXES[0], [20, 0, 24, 9], BOXES[2]])
    predictions = build_predictions(halved, [(0, 1, ON, 0.9)])
    scores = evaluate((targets, predictions), task="sgdet", protocol="oi")
    assert (scores["R@50"], scores["wmAP_rel"], scores["wmAP_phr"]) == (100, 0, 100)


@pytest.mark.parametrize(
    ("row", "recall"), [([0, 0.2, 0.5, 0.3], 0), ([0, 0.3, 0.5, 0.2], 100), ([0, 9e-6, 0, 0], 0)]
)
def test_open_images_ranks_two_predicates_above_a_minimum_score(row, recall):
    targets = build_scene([(0, 1, ON)])
    assert evaluate((targets, build_rows(targets, {(0, 1): row})), protocol="oi")["R@50"] == recall


def test_equal_scores_give_one_average_precision_in_any_order():
    first, second = build_scene([(0, 1, ON)]), build_scene([(1, 2, ON)], "b")
    images = [(scene, build_predictions(scene, [(0, 1, ON, 0.5)])) for scene in (first, second)]
    for order in images, images[::-1]:
        assert evaluate(*order).per_predicate()["average_precision"].tolist() == [25]


def test_role_map_accepts_several_predicates_and_any_object_class():
    hold, look = 1, 2
    targets = build_scene([(0, 1, hold), (0, 1, look), (0, 1, look)], labels=[1, 2, 2])
    detections = build_scene([], labels=[1, 1, 2])  # the held cup is labelled as a person
    rows = {(0, 2): [0, 0.9, 0, 0, 0], (0, 1): [0, 0.8, 0.7, 0, 0], (2, 0): [0, 0, 1, 0, 0]}
    scores = evaluate(
        (targets, build_rows(detections, rows)),
        task="sgdet",
        vocabulary=PERSON_VOCABULARY,
        protocol="hoi",
    )
    # "hold" has a false positive first. The triplet whose subject is a cup is not an interaction.
    assert scores.per_predicate()["role_AP"].to_dict() == {"hold": 50, "look": 100}
    assert (scores["role_mAP"], scores["interaction_mAP"]) == (75, 0)


def test_psg_counts_a_repeated_relation_once():
    targets = build_scene([(0, 1, ON), (0, 1, ON), (0, 2, WEARING)])
    image = targets, build_predictions(targets, [(0, 1, ON, 0.9)])
    assert evaluate(image)["R@20"] == pytest.approx(200 / 3)
    scores = evaluate(image, protocol="psg")
    assert (scores["R@20"], scores.about["protocol"]) == (50, "psg (boxes)")


def test_relation_nms_gives_conflicting_pairs_different_predicates():
    boxes = {"boxes": [BOXES[0], BOXES[1], [21, 0, 29, 9]], "labels": [MAN, HORSE, HORSE]}
    targets = build_scene([(0, 1, RIDING)], **boxes)
    rows = {(0, 1): [0.1, 0.6, 0.3, 0], (0, 2): [0.1, 0.5, 0.4, 0]}
    image = targets, build_rows(targets, rows)
    plain, suppressed = evaluate(image), evaluate(image, relation_nms=True)
    assert (plain["R@20"], suppressed["R@20"], suppressed["R@1"]) == (0, 100, 0)
    assert suppressed["ngR@3"] == plain["ngR@3"] == 100
    assert "release (relation NMS) protocol" in suppressed.caption
    protocols = wb.compare([plain, suppressed]).index.get_level_values("protocol")
    assert protocols.tolist() == ["release", "release (relation NMS)"]
    with pytest.raises(wb.WorkbenchError, match="one protocol"):
        wb.paired_gain(suppressed, plain)


def test_pair_recall_and_predicate_rank_example():
    first = build_scene([(0, 1, ON), (0, 2, ON), (1, 2, WEARING), (2, 0, RIDING)])
    second = build_scene([(0, 1, ON)], "b")
    rows = {(0, 1): [0, 0.9, 0.1, 0], (0, 2): [0, 0.1, 0.6, 0.3], (1, 2): [0, 0.5, 0.5, 0]}
    scores = evaluate(
        (first, build_rows(first, rows)),
        (second, build_rows(second, {(0, 1): [0.9, 0.01, 0.04, 0.05]})),
    )
    assert (scores["pair_R@20"], scores["pair_R@1"], scores["R@20"]) == (87.5, 62.5, 12.5)
    # "on" has the ranks 0 and 2 in one image, and 2 in the other. No other relation is listed.
    assert scores["predicate_rank"] == 1.5


def test_predicate_rank_does_not_depend_on_the_batches():
    first, second = build_scene([(0, 1, ON)]), build_scene([(0, 1, ON)], "b")
    unscored = replace(first, scores=np.zeros(3, np.float32))
    repeated = build_scene([], "b", [*BOXES[:2], [21, 0, 29, 9]], [MAN, HORSE, HORSE])
    parts = [
        build_rows(unscored, {(0, 1): [0, 0.1, 0.6, 0.3]}),
        build_rows(repeated, {(0, 1): [0, 0.9, 0.1, 0], (0, 2): [0, 0.2, 0.8, 0]}),
    ]
    separate = evaluate(*zip([first, second], parts, strict=True), task="sgdet")
    batch = wb.SceneGraphs.concat([first, second]), wb.Predictions.concat(parts)
    assert evaluate(batch, task="sgdet")["predicate_rank"] == separate["predicate_rank"] == 1


def test_detector_recall_and_ceilings_example():
    first = build_scene([(0, 1, ON), (0, 1, RIDING), (0, 2, WEARING)])
    second = build_scene([(0, 1, ON)], "b")
    mislabelled = build_scene([], labels=[MAN, HORSE, MAN])
    shifted = build_scene([], "b", [BOXES[0], [26, 0, 35, 9]], [MAN, HORSE])
    scores = evaluate(
        (first, build_predictions(mislabelled, [])),
        (second, build_predictions(shifted, [])),
        task="sgdet",
    )
    values = [scores[name] for name in ("detector_recall", "R_ceiling", "mR_ceiling")]
    assert values == pytest.approx([50, 100 / 3, 50])


@pytest.mark.parametrize(
    ("counts", "groups"),
    [
        ([80, 18, 1, 1], "head body tail tail"),
        ([79, 18, 2, 1], "head head body tail"),
        ([70, 10, 10, 10], "head head head head"),
        ([94, 2, 2, 2], "head body body body"),
        ([0, 5, 0, 0], "tail head tail tail"),
    ],
)
def test_frequency_groups_follow_the_training_counts(counts, groups):
    assigned = assign_frequency_groups(PERSON_VOCABULARY, np.array([10**6, *counts]))
    assert assigned == ("", *groups.split())


def test_vg150_has_the_published_frequency_groups():
    vocabulary = load_standard_vocabulary()
    groups = assign_frequency_groups(vocabulary, None)
    assert [groups.count(name) for name in ("head", "body", "tail")] == [7, 21, 22]
    assert groups[vocabulary.predicates.index("riding")] == "body"


def test_group_recall_is_the_mean_of_its_predicates():
    targets = build_scene([(0, 1, ON), (0, 2, WEARING), (2, 1, RIDING)], labels=[MAN, HORSE, HAT])
    image = targets, build_predictions(targets, [(0, 1, ON, 0.9), (0, 2, WEARING, 0.9)])
    result = evaluate(image, predicate_counts=np.array([0, 50, 49, 1])).to_dict()
    assert [result[f"{name}_mR@20"] for name in ("head", "body", "tail")] == [50, None, 100]
    assert result["per_predicate"]["wearing"]["group"] == "tail"
    assert "head_mR@20" not in evaluate(image)


def test_any_k_is_reported_and_a_truncated_ranking_refuses_a_larger_one():
    boxes = [[20 * index, 0, 20 * index + 9, 9] for index in range(12)]
    pairs = ragged.enumerate_ordered_pairs(np.array([12])).tolist()
    targets = build_scene([(*pairs[4], ON), (*pairs[120], ON)], boxes=boxes, labels=[MAN] * 12)
    rows = [(*pair, ON, 1 - index / 200) for index, pair in enumerate(pairs)]
    image = targets, build_predictions(targets, rows)
    scores = evaluate(image)
    assert [scores[f"R@{k}"] for k in (4, 5, 120, 121)] == [0, 50, 50, 100]
    assert wb.compare([scores], ["mR@5", "wmAP_rel"]).to_dict("list") == {"mR@5": [50]}
    for truncated, name in (scores, "ngR@121"), (evaluate(image, predicates_per_pair=2), "R@121"):
        with pytest.raises(wb.WorkbenchError, match="Evaluate again with k=121"):
            truncated[name]
    deep = evaluate(image, k=[121, 5], predicates_per_pair=2).metrics
    assert (deep["R@5"], deep["R@100"], deep["R@121"], deep["ngR@121"]) == (50, 50, 100, 100)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k must be an integer of at least 1; got 0"),
        ({"k": "50"}, "got '50'"),
        ({"k": [10**6]}, "at most 10,000"),
        ({"predicates_per_pair": 1.5}, "predicates_per_pair must be an integer"),
        ({"protocol": "coco"}, "release, vrd, oi, psg, hoi"),
        ({"protocol": "oi", "relation_nms": True}, "requires predicates_per_pair=1"),
        ({"task": "sgdet", "relation_nms": True}, "predcls and sgcls"),
        ({"overlap": "masks"}, "requires protocol='psg'"),
        ({"protocol": "hoi"}, "requires the class 'person'"),
        ({"predicate_counts": [1, 2]}, "must have 4 values"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        evaluate(**options)


def test_commands_and_csv_show_the_requested_metrics(cli, tmp_path):
    case = CASES_DIRECTORY / "detector-recall"
    path, data = case / "predictions.json", case / "data"
    text = cli("evaluate", "--per-predicate", "--k", "7", data=data, predictions=path)
    assert text.splitlines()[1].split() == ["%", "@7", "@20", "@50", "@100"]
    assert "detector_recall 76.67" in text
    assert "average_precision" in text
    assert "score_wtd" in cli("compare", path, data=data, protocol="oi")
    assert "53.3" in cli("compare", path, data=data, metric="pair_R@100")
    [row] = json.loads(cli("compare", path, "--json", data=data, k=7)).values()
    scores = wb.evaluate_predictions(path, data)
    assert row["R@7"] == scores["R@7"]
    wb.save_results([scores], tmp_path / "results.csv", per_predicate=True)
    lines = (tmp_path / "results.csv").read_text()
    assert f",precision/on,{row['per_predicate']['on']['precision']}," in lines
    assert f",predicate_rank,{scores['predicate_rank']}," in lines
