"""Parameters arrive as strings from papermill and from `reproduce -p`."""

import pytest

import workbench as wb
from workbench.app.notebooks import find_notebook
from workbench.app.reproduce import _assign_notebook_parameters
from workbench.common.parameters import parse_mapping, parse_names, parse_value
from workbench.data.synthetic.demo import generate_demo


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((text, text) for text in ("0017", "0x1F", "1:30", "1_000", "2024-01-02", "a,b")),
        *[("17", 17), ("-0.50", -0.5), ("1e-3", 0.001), ("true", True), ("None", None)],
        ("{px2graph: 2, ids: [007]}", {"px2graph": 2, "ids": ["007"]}),
    ],
)
def test_only_decimal_strings_are_parsed_as_numbers(text, expected):
    parsed = parse_value("parameter", text)
    assert (parsed, type(parsed)) == (expected, type(expected))


@pytest.mark.parametrize("image_id", ["0017", "1.10", "1e3", "no", "a: b #1"])
def test_image_id_is_not_converted_to_a_number(image_id):
    notebook = find_notebook("explorer")
    parameters = _assign_notebook_parameters([notebook], [f"image={image_id}", "top=5"])
    assert parameters == {notebook: {"image": image_id, "top": 5}}


@pytest.mark.parametrize(
    "text",
    ['{"epochs": 1, "clip": null}', "{'epochs': 1, 'clip': None}", "{epochs: 1, clip: none}"],
)
def test_a_mapping_may_be_json_python_or_yaml(text):
    assert parse_mapping("settings", text) == {"epochs": 1, "clip": None}


@pytest.mark.parametrize("value", ["a, b", "[a, b]", '["a", "b"]', ("a", "b")])
def test_names_may_be_a_list_or_text(value):
    assert parse_names("models", value) == ["a", "b"]


def test_a_study_and_its_grid_take_strings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study = wb.Study(
        generate_demo(train_count=4, test_count=1), None, 2024, "2", '{"epochs": 1}', "1"
    )
    assert (study.out, study.settings) == (tmp_path / "2024", {"epochs": 1})
    grid = wb.Grid(study, "[predcls]", "[freq, imp]", None, "baseline", "{freq: 1}")
    assert [job.training_settings["model"] for job in grid.jobs] == ["freq", "imp", "imp"]


@pytest.mark.parametrize(
    ("name", "value"),
    [("settings", "epochs=1"), ("settings", "{epochs"), ("settings", 3), ("seeds", "two")],
)
def test_an_invalid_value_names_its_parameter(name, value):
    with pytest.raises(wb.WorkbenchError, match=name):
        wb.Study(**{name: value})
