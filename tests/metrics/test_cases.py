"""Small inputs whose metrics were computed without the workbench, through `evaluate --json`."""

import json

import pytest

from tests.support.paths import CASES_DIRECTORY


@pytest.fixture
def evaluate_case(cli):
    """Return a function that gives the output of `evaluate` and the content of expected.json."""

    def evaluate(case, *arguments, file_name="predictions.json"):
        directory = CASES_DIRECTORY / case
        output = cli(
            "evaluate",
            "--json",
            *arguments,
            data=directory / "data",
            predictions=directory / file_name,
        )
        return json.loads(output), json.loads((directory / "expected.json").read_text())

    return evaluate


def assert_has_values(result, expected):
    assert {name: result[name] for name in expected} == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("file_name", "task"),
    [("relationship_det_result.mat", "sgdet"), ("predicate_det_result.mat", "predcls")],
)
def test_matlab_triplet_lists(evaluate_case, file_name, task):
    result, expected = evaluate_case("triplet-list", "--protocol", "vrd", file_name=file_name)
    assert_has_values(result, expected[file_name])
    assert (result["task"], result["eCE"]) == (task, None)


def test_each_predicate_has_its_count_recall_and_precision(evaluate_case):
    result, expected = evaluate_case("predicate-precision")
    assert result["per_predicate"].keys() == expected["per_predicate"].keys()
    for name, values in expected["per_predicate"].items():
        assert_has_values(result["per_predicate"][name], values)


def test_detector_recall_and_pair_recall(evaluate_case):
    result, expected = evaluate_case("detector-recall")
    assert_has_values(result, expected["metrics"])
    assert result["R@100"] < result["pair_R@100"] <= result["R_ceiling"]


def test_open_images_score(evaluate_case):
    result, expected = evaluate_case("open-images-score", "--protocol", "oi")
    assert_has_values(result, expected["metrics"])


@pytest.mark.parametrize("count", ["1", "2", "70"])
def test_predicates_per_pair(evaluate_case, count):
    arguments = "--protocol", "vrd", "--predicates-per-pair", count
    result, expected = evaluate_case("top-k-predicates", *arguments)
    assert_has_values(result, expected["metrics_by_predicates_per_pair"][count])
    assert result["protocol"].startswith(f"vrd ({count} predicate")
