"""Predictions as ranked triplet lists, in JSON and in the MATLAB files of Lu et al."""

import json
import shutil

import numpy as np
import pytest
from scipy.io import loadmat, savemat

import workbench as wb
from tests.support import reference_metrics as reference
from tests.support.builders import BOXES, ON, RIDING, VOCABULARY, WEARING, build_scene
from tests.support.paths import CASES_DIRECTORY
from tests.support.reference_metrics import PERSON_VOCABULARY, generate_detections
from workbench.decision.formats.triplets import parse_triplet_record
from workbench.decision.formats.vrd_format import RESULT_VARIABLES

CASE = CASES_DIRECTORY / "triplet-list"
SCENES = [build_scene([(0, 1, RIDING), (0, 2, WEARING)]), build_scene([(0, 1, ON)], "b")]
DATASET = wb.Dataset("scenes", VOCABULARY, {"test": wb.SceneGraphs.concat(SCENES)})
MAN = {"box": BOXES[0], "label": "man"}
HORSE = {"box": BOXES[1], "label": 2}
TRIPLET = {"subject": MAN, "predicate": "on", "object": HORSE, "score": 0.9}
ARRAYS = {"boxes": BOXES, "labels": [1, 2, 3], "pairs": [[0, 1]], "predicates": [1]}


def write_records(directory, *records):
    path = directory / "triplets.json"
    path.write_text(json.dumps({"images": records}))
    return path


def write_matlab_file(path, cells_by_name):
    arrays = {name: np.empty((1, len(cells)), object) for name, cells in cells_by_name.items()}
    for name, cells in cells_by_name.items():
        for index, cell in enumerate(cells):
            arrays[name][0, index] = cell
    savemat(path, arrays)


def count_one_to_one_matches(targets, detections, compute_overlap):
    """Follow Lu et al.: each detection claims the unclaimed relation that it overlaps most."""
    unclaimed = list(targets)
    for detection in detections:
        candidates = [x for x in unclaimed if x[:3] == detection[:3]]
        best = max(candidates, key=lambda x: compute_overlap(detection, x), default=None)
        if best and compute_overlap(detection, best) >= 0.5:
            unclaimed.remove(best)
    return len(targets) - len(unclaimed)


@pytest.mark.parametrize("seed", range(3))
def test_matlab_list_scores_as_its_rows_do(tmp_path, seed):
    rng = np.random.default_rng(seed)
    targets, predictions = generate_detections(seed)
    rows = reference.list_predictions(predictions, 3, 150)
    rows = [rows[index] for index in rng.choice(len(rows), len(rows))]  # unsorted, with repeats
    # Scores on both sides of 0, which float32 cannot tell apart.
    rows = [x._replace(score=rng.choice([-1e4, 1e4]) + 1e-6 * rng.random()) for x in rows]
    images = [[x for x in rows if x.image == index] for index in range(len(targets))]
    columns = (
        [[[x.labels[0], x.predicate, x.labels[1]] for x in image] for image in images],
        [[x.score for x in image] for image in images],
        *([[x.boxes[role] for x in image] for image in images] for role in (0, 1)),
    )
    write_matlab_file(tmp_path / "result.mat", dict(zip(RESULT_VARIABLES, columns, strict=True)))
    write_matlab_file(tmp_path / "imagePath.mat", {"imagePath": [f"{x}.jpg" for x in targets.ids]})
    dataset = wb.Dataset("random", PERSON_VOCABULARY, {"test": targets})
    scores = wb.evaluate_predictions(tmp_path / "result.mat", dataset, protocol="vrd", k=5)

    relations = reference.list_targets(targets)
    overlaps = {"R": reference.compute_relation_iou, "phraseR": reference.compute_phrase_iou}
    for k in 5, 50, 100:
        top = [x for image in images for x in sorted(image, key=lambda x: -x.score)[:k]]
        for family, compute_overlap in overlaps.items():
            expected = count_one_to_one_matches(relations, top, compute_overlap) / len(relations)
            assert scores[f"{family}@{k}"] == pytest.approx(100 * expected)


@pytest.mark.parametrize("protocol", ["release", "oi", "hoi"])
def test_list_of_all_triplets_scores_as_the_score_rows_do(tmp_path, protocol):
    targets, predictions = generate_detections(0)
    dataset = wb.Dataset("random", PERSON_VOCABULARY, {"test": targets})
    records = [
        {
            "id": image.objects.ids[0],
            "boxes": image.objects.boxes,
            "labels": image.objects.labels,
            "pairs": image.pairs[::-1],
            "predicates": image.predicates[::-1],
            "scores": image.triplet_scores[::-1],
        }
        for image in predictions.select_triplets(1000)
    ]
    path = wb.save_predictions(records, tmp_path / "list.json", dataset, "sgdet")
    evaluator = wb.Evaluator(PERSON_VOCABULARY, "sgdet", wb.ZeroShot(np.zeros((0, 3))), protocol)
    evaluator.update(targets, predictions)
    expected = evaluator.compute().metrics
    del expected["mAP"]  # a list has no label scores
    actual = wb.evaluate_predictions(path, dataset, protocol=protocol).metrics
    assert actual == pytest.approx(expected)


def test_protocol_decides_whether_a_repeated_pair_counts(tmp_path):
    triplets = [
        TRIPLET | {"predicate": "Riding", "score": 0, "subject": MAN | {"label": 1}},
        TRIPLET,
    ]
    path = write_records(tmp_path, {"id": "a", "triplets": triplets}, {"id": "b"})
    scores = wb.evaluate_predictions(path, DATASET)
    assert (scores.about["task"], scores["R@20"], scores["ngR@20"]) == ("predcls", 0, 25)
    assert scores.warnings[0].startswith("Triplets left out under the graph constraint: 1.")
    vrd = wb.evaluate_predictions(path, DATASET, protocol="vrd")
    assert (vrd["R@1"], vrd["R@2"], vrd.warnings) == (0, pytest.approx(100 / 3), [])
    limited = wb.evaluate_predictions(path, DATASET, protocol="vrd", predicates_per_pair=1)
    assert limited["R@20"] == 0


def test_list_without_scores_is_ranked_in_its_order(tmp_path):
    record = ARRAYS | {"id": "b", "pairs": [[1, 0], [0, 1]], "predicates": [1, 1]}
    scores = wb.evaluate_predictions(write_records(tmp_path, record), DATASET)
    assert (scores["R@1"], scores["R@2"], scores.to_dict()["eCE"]) == (0, 50, None)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"triplets": {}}, "triplets must be a list"),
        ({"triplets": [[0, 1, 1]]}, "triplet 0 must be an object with the keys subject"),
        ({"triplets": [TRIPLET, {"subject": MAN}]}, "triplet 1 lacks predicate, object"),
        ({"triplets": [TRIPLET | {"object": {"label": 1}}]}, "object of triplet 0 lacks box"),
        ({"triplets": [TRIPLET | {"object": MAN | {"box": [1, 2]}}]}, "must have 4 numbers"),
        ({"triplets": [TRIPLET | {"predicate": "under"}]}, "'under' is not among the predicates"),
        ({"triplets": [TRIPLET, TRIPLET | {"score": None}]}, "triplet 1 lacks score"),
        (ARRAYS | {"predicates": [0]}, "predicates must be from 1 to 3; got 0"),
        (ARRAYS | {"predicates": [1, 2]}, "got 2 for 1 pairs"),
        (ARRAYS | {"pairs": [[0, 3]]}, "pairs must index its 3 boxes"),
        (ARRAYS | {"scores": [float("nan")]}, "scores must be 1 finite numbers"),
        (ARRAYS, "lack scores, which those of image a have"),
        (ARRAYS | {"predicate_scores": [[0, 1, 0, 0]]}, "other images have triplet lists"),
    ],
)
def test_invalid_record_is_rejected_with_its_file_and_image(tmp_path, record, message):
    path = write_records(tmp_path, {"id": "a", "triplets": [TRIPLET]}, {"id": "b"} | record)
    with pytest.raises(wb.WorkbenchError, match=f"triplets.json, image b: .*{message}"):
        wb.evaluate_predictions(path, DATASET)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "predcls"}, "predcls requires the annotated labels.* as sgcls"),
        ({"nrf": 0.5}, "needs background scores"),
        ({"relation_nms": True}, "needs the scores of all predicates"),
    ],
)
def test_option_that_a_list_cannot_support_is_rejected(tmp_path, options, message):
    path = write_records(tmp_path, ARRAYS | {"id": "a", "labels": [1, 1, 1]})
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.evaluate_predictions(path, DATASET, **options)


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("rlp_confs_ours", None, "lacks the variables rlp_confs_ours"),
        ("rlp_confs_ours", lambda cells: cells[1:], "has 4 cells, but .* lists 5 images"),
        ("sub_bboxes_ours", lambda cells: [x[1:] for x in cells], r"cell 1 \(image 1224_b\): sub_"),
        ("rlp_labels_ours", lambda cells: [x - 1 for x in cells], "must be from 1 to 5; got 0"),
    ],
)
def test_invalid_matlab_file_is_rejected(tmp_path, name, edit, message):
    variables = loadmat(CASE / "relationship_det_result.mat")
    cells = {key: [*variables[key][0]] for key in RESULT_VARIABLES if edit or key != name}
    write_matlab_file(tmp_path / "result.mat", cells | ({name: edit(cells[name])} if edit else {}))
    shutil.copy(CASE / "imagePath.mat", tmp_path)
    with pytest.raises(wb.WorkbenchError, match=f"result.mat.*{message}"):
        wb.evaluate_predictions(tmp_path / "result.mat", CASE / "data")


def test_image_list_is_found_in_the_authors_layout_and_damage_is_reported(tmp_path):
    for name in "results", "data":
        (tmp_path / name).mkdir()
    path = tmp_path / "results/predicate.mat"
    content = (CASE / "predicate_det_result.mat").read_bytes()
    path.write_bytes(content)
    with pytest.raises(wb.WorkbenchError, match=r"needs imagePath\.mat"):
        wb.evaluate_predictions(path, CASE / "data")
    shutil.copy(CASE / "imagePath.mat", tmp_path / "data")
    assert wb.evaluate_predictions(path, CASE / "data").about["missing_images"] == []
    version_7_3 = content[:124] + b"\0\2" + content[126:]
    for damaged, message in (content[:300], "Cannot read"), (version_7_3, "option -v7"):
        path.write_bytes(damaged)
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.evaluate_predictions(path, CASE / "data")


def test_list_opens_in_compare_and_the_explorer(cli):
    path, data = CASE / "relationship_det_result.mat", CASE / "data"
    rows = json.loads(cli("compare", path, "--json", data=data, protocol="vrd"))
    assert rows["relationship_det_result"]["R@50"] == pytest.approx(41.6667, abs=0.01)
    analysis = wb.Analysis(path, data=data)
    assert analysis.dashboard().debiased["R@50"] == wb.evaluate_predictions(path, data)["R@50"]
    assert analysis.scene("1224_b").graph().to_networkx().number_of_edges() > 0


def test_open_images_keeps_the_lowest_quantile_of_a_large_file():
    triplets = parse_triplet_record({"id": "b", "scores": [-5]} | ARRAYS, VOCABULARY)
    levels = np.linspace(-5, 5, 200_000)
    evaluator = wb.Evaluator(VOCABULARY, "sgdet", wb.ZeroShot(np.zeros((0, 3))), "oi")
    evaluator.update(SCENES[1], triplets.to_predictions(len(VOCABULARY.predicates), levels))
    assert evaluator.compute()["R@50"] == 100
