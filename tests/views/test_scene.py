import json
from dataclasses import replace
from itertools import combinations
from types import SimpleNamespace
from xml.etree import ElementTree

import networkx as nx
import numpy as np
import plotly.graph_objects as go
import pytest
from PIL import Image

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
from tests.support.markup_names import (
    HTML_CLASS,
    HTML_PREDICATE,
    TEX_CLASS,
    TEX_PREDICATE,
    find_markup_image,
    train_markup_run,
)
from tests.support.paths import (
    PARITY_DIRECTORY,
)
from workbench.views.analysis.image_evaluation import ImageEvaluation
from workbench.views.analysis.scene import PairSelection
from workbench.views.colors import HIGHLIGHT_COLORS
from workbench.views.drawing.graph import MAX_EDGES
from workbench.views.drawing.layout import GRAPH_WIDTH, compute_layout
from workbench.views.drawing.routing import estimate_half_size

ORIGIN = SimpleNamespace(
    vocabulary=VOCABULARY, zero_shot=wb.ZeroShot(np.array([[MAN, HORSE, RIDING]]))
)
TARGETS = build_scene([(0, 1, RIDING)])
CORRECT, OTHER = (0, 1, RIDING, 0.8), (0, 2, WEARING, 0.9)
SHIFTED_BOXES = build_scene([], boxes=[[0, 50, 9, 59], *BOXES[1:]])
MISLABELLED = build_scene([], labels=(HAT, HORSE, HAT))


@pytest.fixture(scope="module")
def markup_analysis(tmp_path_factory):
    run = train_markup_run(tmp_path_factory.mktemp("odd") / "run")
    return wb.Analysis(run, image=find_markup_image(run))


@pytest.fixture(scope="module")
def sgdet_analysis():
    run = wb.Run(
        PARITY_DIRECTORY / "checkpoints" / "motifs-sum.pth", PARITY_DIRECTORY / "vg", task="sgdet"
    )
    return wb.Analysis(run)


@pytest.mark.parametrize(
    ("objects", "triplets", "nrf", "top", "outcome", "statuses"),
    [
        (TARGETS, [], None, 5, "not proposed", []),
        (TARGETS, [CORRECT], None, 5, "found", ["hit"]),
        (SHIFTED_BOXES, [CORRECT], None, 5, "no box", ["unannotated"]),
        (MISLABELLED, [CORRECT], None, 5, "wrong label", ["wrong label"]),
        (TARGETS, [(0, 1, ON, 0.8)], None, 5, "wrong predicate", ["wrong predicate"]),
        (TARGETS, [(0, 1, ON, 0.8)], 0.05, 5, "wrong predicate", []),
        (TARGETS, [CORRECT], 0.05, 5, "filtered", []),
        (TARGETS, [OTHER, CORRECT], None, 1, "ranked too low", ["unannotated"]),
        (TARGETS, [OTHER, CORRECT], 0.5, 2, "found", ["unannotated", "hit"]),
    ],
)
def test_relation_outcomes_and_edge_statuses(objects, triplets, nrf, top, outcome, statuses):
    evaluation = ImageEvaluation(ORIGIN, TARGETS, build_predictions(objects, triplets), nrf, top)
    assert evaluation.build_outcome_table()["outcome"].tolist() == [outcome]
    assert evaluation.build_edges(evaluation)["status"].tolist() == statuses


def test_edges_flag_changed_and_zero_shot_triplets():
    before = ImageEvaluation(
        ORIGIN, TARGETS, build_predictions(TARGETS, [OTHER, (0, 1, ON, 0.8)]), None, 5
    )
    edges = replace(before, predictions=build_predictions(TARGETS, [OTHER, CORRECT])).build_edges(
        before
    )
    assert edges["changed"].tolist() == [False, True]
    assert edges["zero_shot"].tolist() == [True, False]
    assert edges["otherwise"].tolist() == ["wearing, rank 1", "on, rank 2"]


def test_graph_equals_run_predictions(tiny_run):
    run, decision = tiny_run(), wb.Decision("te", 0.9, 6)
    analysis = wb.Analysis(run, effect="te", nrf=0.9, top=6)
    predictions = next(run.predict(run.split()[analysis.image], decision))
    edges = analysis.scene().graph().edges
    assert edges[["subject", "object"]].to_numpy().tolist() == predictions.pairs.tolist() != []
    assert edges["predicate"].tolist() == [
        run.vocabulary.predicates[p] for p in predictions.predicates
    ]


def test_node_positions_do_not_depend_on_controls(tiny_run):
    runs = tiny_run(), tiny_run(loss="csl")
    first = wb.Analysis(*runs)
    positions = first.scene().graph().layout.positions
    assert len(np.unique(positions, axis=0)) == len(positions)
    for controls in {"effect": "nie"}, {"nrf": 0.3}, {"top": 100}, {"run": 1}:
        uncached_analysis = wb.Analysis(*runs, image=first.image).choose(**controls)
        for graph in (
            *uncached_analysis.scene().graphs.values(),
            *uncached_analysis.what_if(remove=[0]).graphs.values(),
        ):
            assert np.array_equal(graph.layout.positions, positions)


def test_circular_layout_avoids_crossings_of_likely_edges():
    corners = np.array([[0, 0], [50, 0], [100, 0], [100, 100], [50, 100], [0, 100]], float)
    links = np.zeros((6, 6))
    links[[0, 1, 2], [3, 4, 5]] = 1  # in the image, all three cross in the middle
    positions, height, *_ = compute_layout(np.hstack([corners, corners + 9]), links)
    angular_ranks = np.arctan2(*(positions - (GRAPH_WIDTH / 2, height / 2)).T).argsort().argsort()
    for (a, b), (c, d) in combinations(np.sort(angular_ranks.reshape(2, 3).T), 2):
        assert (a < c < b) == (a < d < b)


@pytest.mark.parametrize("top", [10, 100])
def test_80_boxes_stay_readable(sgdet_analysis, top):
    for graph in sgdet_analysis.choose(top=top).scene().graphs.values():
        drawing = graph.build_drawing()
        labels = [label for label in drawing.labels if label.hover]
        assert sum(bool(label.key) for label in labels) >= 0.8 * min(len(graph.edges), MAX_EDGES)
        for a, b in combinations(labels, 2):
            assert (
                np.abs(a.position - b.position)
                >= estimate_half_size(a.text) + estimate_half_size(b.text)
            ).any()
        for label in labels:
            assert (
                np.abs(label.position - (GRAPH_WIDTH / 2, drawing.height / 2))
                + estimate_half_size(label.text)
                <= (GRAPH_WIDTH / 2, drawing.height / 2)
            ).all()
    assert len(sgdet_analysis.scene().graph().box_names) == 80


def test_sgdet_equals_evaluate_and_highlights_undetected_boxes(sgdet_analysis):
    expected = sgdet_analysis.source.run.evaluate(wb.Decision("tde"))
    assert sgdet_analysis.dashboard().debiased.bins == pytest.approx(expected.bins)
    view = sgdet_analysis.scene()
    missed = view.graph("truth").edges[view.table()["debiased"] == "no box"].iloc[0]
    selection = PairSelection("truth", missed["subject"], missed["object"])
    assert view.resolve_pair(selection) is None
    highlighted = [
        line
        for line in view.build_image_figure(selection).data
        if line.line.color == HIGHLIGHT_COLORS[0]
    ]
    assert (highlighted[0].x[0], highlighted[0].y[0]) == pytest.approx(
        view.graph("truth").objects.boxes[selection.subject, :2], abs=0.1
    )


def test_sgcls_what_if_keeps_new_label_and_reproduces_unedited_image():
    run = wb.Run(
        PARITY_DIRECTORY / "checkpoints" / "motifs-sum.pth", PARITY_DIRECTORY / "vg", task="sgcls"
    )
    analysis = wb.Analysis(run)
    recorded = analysis.scene().sides["debiased"].predictions
    recomputed = analysis.what_if().sides["after"].predictions
    assert recomputed.triplet_scores == pytest.approx(recorded.triplet_scores, abs=1e-3)
    label = recorded.objects.labels[0] % 2 + 1
    edited = analysis.what_if(labels={0: run.vocabulary.classes[label]}).graphs["after"]
    assert edited.objects.labels.tolist() == [label, *recorded.objects.labels[1:]]


def test_what_if_keeps_detected_boxes_and_labels(sgdet_analysis):
    view, objects = sgdet_analysis.what_if(remove=[0]), sgdet_analysis.scene().graph().objects
    assert np.array_equal(view.graphs["after"].objects.labels, objects.labels)
    assert np.array_equal(view.graphs["after"].objects.boxes, objects.boxes)
    assert view.table()["after"].isna().sum() == 2 * 79


def test_empty_graph_shows_notice(tiny_run):
    figure = wb.Analysis(tiny_run(), nrf=0).scene().figure()
    assert "No pair clears the threshold." in [note.text for note in figure.layout.annotations]


def test_dataset_without_image_files_and_with_self_relation(tmp_path):
    relations = [(0, 1, RIDING), (0, 2, WEARING)]
    images = [build_scene(relations, str(index), np.add(BOXES, 7 * index)) for index in range(5)]
    single_box_image = build_scene([(0, 0, ON)], "alone", BOXES[:1], [MAN])
    stored = {
        "train": wb.SceneGraphs.concat(images[1:]),
        "test": wb.SceneGraphs.concat([images[0], single_box_image]),
    }
    run = wb.train(
        wb.Dataset("bare", VOCABULARY, stored), tmp_path / "run", epochs=1, word_vectors=None
    )
    analysis = wb.Analysis(run, image="0")
    assert analysis.scene().caption.endswith("no image file")
    assert analysis.scene().build_image_figure().layout.xaxis.range[1] >= 49
    single_box_analysis = analysis.choose(image="alone")
    texts = [
        note.text for note in single_box_analysis.scene(truth=True).figure().layout.annotations
    ]
    assert "There is no pair of boxes." in texts
    assert "1 annotated" in texts
    with pytest.raises(wb.WorkbenchError, match="fewer than two boxes"):
        single_box_analysis.causal()
    explorer = wb.explore(analysis, live=True)
    for tab in 1, 2:
        explorer.tab_container.selected_index, explorer.image_controls.image.value = tab, "alone"
        assert explorer.tabs[tab].body.layout.display == "none"
        assert "fewer than two boxes" in explorer.tabs[tab].notice.html
        explorer.image_controls.image.value = "0"
        assert (explorer.tabs[tab].body.layout.display, explorer.tabs[tab].notice.html) == (
            None,
            "",
        )


def test_exports_preserve_graph_and_names(markup_analysis, tmp_path):
    graph = markup_analysis.scene().graph()
    paths = {kind: graph.save(tmp_path / f"g.{kind}") for kind in ("json", "graphml", "svg", "png")}
    for network in (
        graph.to_networkx(),
        nx.node_link_graph(json.loads(paths["json"].read_text()), edges="edges"),
        nx.read_graphml(paths["graphml"], node_type=int),
    ):
        assert {HTML_CLASS, TEX_CLASS} <= {label for _, label in network.nodes(data="label")}
        expected = graph.edges[["subject", "object", "predicate"]].itertuples(
            index=False, name=None
        )
        assert sorted(network.edges(data="predicate")) == sorted(expected)
    texts = [node.text for node in ElementTree.parse(paths["svg"]).findall(".//{*}text")]
    assert {*graph.box_names} <= {*texts}
    with Image.open(paths["png"]) as exported_image:
        assert exported_image.width == 3 * GRAPH_WIDTH
        assert len(exported_image.getcolors(1 << 24)) > 50
    assert sorted(tmp_path.iterdir()) == sorted(paths.values())


def test_a_failed_export_leaves_the_old_file(markup_analysis, tmp_path, monkeypatch):
    def raise_disk_error(*_):
        raise OSError("the disk is full")

    target = markup_analysis.scene().graph().save(tmp_path / "g.svg")
    old_content = target.read_text()
    monkeypatch.setattr("workbench.views.graph.Graph.render_file", raise_disk_error)
    with pytest.raises(OSError, match="full"):
        markup_analysis.scene().graph().save(target)
    with pytest.raises(wb.WorkbenchError, match="json, graphml, svg, pdf, png"):
        markup_analysis.scene().graph().save(tmp_path / "g.gif")
    assert [path.read_text() for path in tmp_path.iterdir()] == [old_content]


def test_static_output_escapes_names(markup_analysis):
    names = markup_analysis.scene().graph().box_names
    pair = [
        next(index for index, name in enumerate(names) if word in name)
        for word in (HTML_CLASS, TEX_CLASS)
    ]
    views = (
        markup_analysis.scene(truth=True),
        markup_analysis.causal(pair),
        markup_analysis.what_if(pair, labels={pair[0]: TEX_CLASS}),
    )
    for view in (*views, markup_analysis.scene().graph(), markup_analysis.dashboard()):
        text = "".join(
            str(go.Figure(part.to_dict()).to_dict()) if isinstance(part, go.Figure) else part
            for part in view.render_static()
        )
        assert not [
            name for name in (HTML_CLASS, TEX_CLASS, HTML_PREDICATE, TEX_PREDICATE) if name in text
        ]
        assert "&lt;" in text
