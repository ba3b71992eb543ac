"""The qualitative figure, on predictions whose gains and losses are known."""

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
from tests.support.pdf_files import read_pdf_font_types, read_pdf_text
from workbench.views.drawing.graph_excerpt import match_nodes
from workbench.views.frontend.save_buttons import SaveBar

RELATIONS = [(0, 1, RIDING), (0, 2, WEARING)]
# The predicates of both true pairs: the baseline's, then the debiased ones.
PREDICATES_BY_IMAGE = {
    "gains-one": ([ON, WEARING], [RIDING, WEARING]),
    "gains-two": ([ON, ON], [RIDING, WEARING]),
    "swaps": ([ON, WEARING], [RIDING, ON]),
    "loses": ([RIDING, WEARING], [RIDING, ON]),
}
DATASET = wb.Dataset(
    "mine",
    VOCABULARY,
    {
        "train": build_scene([(0, 2, WEARING)], id="training"),
        "test": wb.SceneGraphs.concat(
            [build_scene(RELATIONS, id=id) for id in PREDICATES_BY_IMAGE]
        ),
    },
)
SIDES = [
    [
        build_predictions(
            build_scene([], id=id),
            [(0, 1, sides[side][0], 0.9), (0, 2, sides[side][1], 0.8), (2, 1, ON, 0.5)],
        )
        for id, sides in PREDICATES_BY_IMAGE.items()
    ]
    for side in range(2)
]


@pytest.fixture(scope="module")
def analysis():
    return wb.Analysis(*SIDES, data=DATASET)


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        ("helped", {"gains-two": [2, 0], "gains-one": [1, 0]}),
        ("hurt", {"loses": [0, 1]}),
        ("zero-shot", {"gains-one": [1, 0], "gains-two": [2, 0], "swaps": [1, 1]}),
    ],
)
def test_images_are_selected_by_their_net_change(analysis, select, expected):
    table = wb.plot_qualitative(analysis, select=select, count=4).table()
    assert list(table.index) == list(expected)
    assert table[["gained", "lost"]].to_numpy().tolist() == list(expected.values())


def test_a_row_has_the_three_graphs_at_the_same_positions(analysis):
    (example,) = wb.plot_qualitative(analysis, images="swaps").examples
    edges = [graph.edges.set_index("predicate")["status"].to_dict() for graph in example.graphs]
    assert edges == [
        {"riding": "annotated", "wearing": "annotated"},
        {"on": "wrong predicate", "wearing": "hit"},
        {"riding": "hit", "on": "wrong predicate"},
    ]
    assert len({graph.layout.positions.tobytes() for graph in example.graphs}) == 1
    (example,) = wb.plot_qualitative(analysis, images=["swaps"], unannotated=True).examples
    assert [len(graph.edges) for graph in example.graphs] == [2, 3, 3]


def test_a_detected_box_matches_the_drawn_copy_of_its_class():
    targets = build_scene([], boxes=[BOXES[0]] * 3, labels=(HORSE, MAN, MAN))
    detections = build_scene(
        [], boxes=[BOXES[0], BOXES[0], np.add(BOXES[0], 500)], labels=(MAN, HAT, MAN)
    )
    assert match_nodes(detections, targets, [0, 2]).tolist() == [2, 0, -1]


def test_detections_are_drawn_on_their_true_boxes_with_their_own_class():
    boxes = np.array([[90, 90, 99, 99], *BOXES[::-1]]) + 1
    sides = [
        [
            build_predictions(
                build_scene([], id, boxes, labels),
                [(3, 2, RIDING, 0.9), (3, 1, WEARING, 0.8), (3, 0, ON, 0.7)],
            )
            for id in PREDICATES_BY_IMAGE
        ]
        for labels in [(HAT, HAT, HAT, MAN), (HAT, HAT, HORSE, MAN)]
    ]
    (example,) = wb.plot_qualitative(*sides, data=DATASET, count=1, unannotated=True).examples
    _, baseline, debiased = example.graphs
    assert (baseline.box_names, debiased.box_names) == (
        ["man", "hat 1", "hat 2"],
        ["man", "horse", "hat"],
    )
    columns = ["subject", "object", "status"]
    assert baseline.edges[columns].to_numpy().tolist() == [[0, 2, "hit"], [0, 1, "wrong label"]]
    assert debiased.edges[columns].to_numpy().tolist() == [[0, 1, "hit"], [0, 2, "hit"]]


def test_invalid_requests_are_explained(analysis, tmp_path):
    for arguments, message in [
        ({"select": "best"}, "helped, hurt"),
        ({"count": 21}, "20"),
        ({"images": []}, "from 1"),
        ({"images": "absent"}, "absent"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.plot_qualitative(analysis, **arguments)
    unchanged = wb.plot_qualitative(SIDES[0], data=DATASET)
    with pytest.raises(wb.WorkbenchError, match="There is no image in which"):
        unchanged.save(tmp_path / "figure.pdf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_batch_job", [False, True])
def test_an_interactive_notebook_shows_save_buttons(analysis, monkeypatch, is_batch_job):
    outputs, messages = [], []
    monkeypatch.setattr("workbench.views.base.is_batch_job", lambda: is_batch_job)
    monkeypatch.setattr("IPython.display.display", lambda output, **_: outputs.append(output))
    monkeypatch.setattr("plotly.io.show", lambda *_, **__: None)
    wb.plot_qualitative(analysis, count=1)._ipython_display_()
    assert isinstance(outputs[-1], SaveBar) != is_batch_job
    if not is_batch_job:
        buttons = outputs[-1].children[-1]
        buttons.send = lambda *message: messages.append(message)
        buttons.handle_message({"format": "svg"})
        [(header, [content])] = messages
        assert header == {"name": "qualitative.svg"}
        assert b"Ground truth" in content


def test_the_command_gives_the_baseline_its_own_effect(cli, tiny_run, tmp_path):
    path = tmp_path / "figure.pdf"
    run = tiny_run()
    data = wb.save_dataset(run.dataset, tmp_path / "data")
    cli("qualitative", run.path, data=data, baseline_effect="te", image="test-1", out=path)
    assert {"TE", "TDE"} <= set(read_pdf_text(path).split())


def test_the_command_writes_a_pdf(cli, tmp_path):
    data = wb.save_dataset(DATASET, tmp_path / "data")
    paths = [tmp_path / "old.json", tmp_path / "new.json"]
    for path, predictions in zip(paths, SIDES, strict=True):
        records = [
            {"id": x.objects.ids[0], "boxes": BOXES, "labels": x.objects.labels}
            | {"pairs": x.pairs, "predicate_scores": x.predicate_scores}
            for x in predictions
        ]
        wb.save_predictions(records, path, DATASET, "predcls")
    output = cli("qualitative", *paths, data=data, out=tmp_path / "figure.pdf", count=1)
    assert "from the top: gains-two)" in output
    text = read_pdf_text(tmp_path / "figure.pdf")
    assert all(word in text for word in ("Ground truth", "old", "new", "riding", "2 hit"))
    assert read_pdf_font_types(tmp_path / "figure.pdf") == {"/CIDFontType2"}
