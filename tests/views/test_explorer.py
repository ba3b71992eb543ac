"""The widget without a browser, its benchmark, and its notebook."""

import json
import re
import threading

import nbformat
import papermill
import plotly.graph_objects as go
import pytest
from pypdf import PdfReader

import workbench as wb
from tests.support.markup_names import HTML_CLASS
from tests.support.paths import (
    REPOSITORY_ROOT,
)
from workbench.app.benchmark.explorer_cases import create_slider_changes
from workbench.app.benchmark.workloads import BenchmarkPaths
from workbench.views.widgets import dashboard_tab
from workbench.views.widgets.components import Plot

NOTEBOOK = REPOSITORY_ROOT / "notebooks" / "05-explorer.ipynb"


@pytest.fixture
def sent_specs(monkeypatch):
    """Record the JSON of each figure that is sent to the browser."""
    specs, show = [], Plot.show_figure

    def record_figure(plot, figure):
        show(plot, figure)
        specs.append(plot.spec)

    monkeypatch.setattr(Plot, "show_figure", record_figure)
    return specs


def test_every_tab_draws_valid_figures_under_every_control(tiny_run, sent_specs):
    runs = tiny_run(), tiny_run(fusion="gate"), tiny_run(model="freq")
    explorer = wb.explore(*runs, live=True)
    assert explorer.controls.run.value == 1
    explorer.controls.run.value = 0
    for tab in range(4):
        explorer.tab_container.selected_index = tab
        for control, value in [
            (explorer.controls.run, 1),
            (explorer.controls.effect, "nde"),
            (explorer.controls.threshold, 0),
            (explorer.controls.top, 100),
            (explorer.controls.run, 2),
            (explorer.controls.threshold, None),
            (explorer.image_controls.image, f"test-{tab + 1}"),
            (explorer.controls.top, 1),
        ]:
            count = len(sent_specs)
            control.value = value
            assert len(sent_specs) > count
        assert explorer.controls.effect.options == (("no effect", "none"),)
    assert repr(explorer.analysis) == "Analysis(no debiasing (freq, ce), top 1, image test-4)"
    for spec in {*sent_specs[::5]}:
        go.Figure(json.loads(spec))


def test_an_error_in_a_callback_is_shown_and_raised(tiny_run, monkeypatch):
    explorer = wb.explore(tiny_run(), live=True)

    def raise_error(*_):
        raise RuntimeError(HTML_CLASS)

    with monkeypatch.context() as patch:
        patch.setattr(wb.Analysis, "scene", raise_error)
        with pytest.raises(RuntimeError):
            explorer.controls.threshold.value = 0.5
    assert "RuntimeError: &lt;b&gt;x&lt;/b&gt;" in explorer.state.error.html
    explorer.controls.threshold.value = 0.6
    assert explorer.state.error.html == ""


def test_edits_persist_until_image_changes(tiny_run):
    explorer = wb.explore(tiny_run(), live=True)
    explorer.tab_container.selected_index, tab = 2, explorer.tabs[2]
    tab.box.value = 1
    tab.corners[0].value += 7
    tab.intervention_checkboxes["Z"].value = True
    tab.box.value = 2
    tab.remove.value = True
    explorer.controls.effect.value = "none"
    assert all(word in tab.summary.html for word in ("1 moved", "2 removed", "Z wiped"))
    explorer.image_controls.step_buttons[1].click()
    assert "Nothing is edited" in tab.summary.html
    assert not tab.intervention_checkboxes["Z"].value


def test_selecting_object_as_subject_reverses_pair(tiny_run):
    explorer = wb.explore(tiny_run(), live=True)
    explorer.tab_container.selected_index, ends = 1, explorer.tabs[1].pair_dropdowns
    before = [end.value for end in ends]
    ends[0].value = before[1]
    assert [end.value for end in ends] == before[::-1]


def test_a_loss_bar_lists_its_images(tiny_run):
    explorer = wb.explore(tiny_run(), nrf=0.5, live=True)
    explorer.tab_container.selected_index, tab = 3, explorer.tabs[3]
    tab.plots["losses"].handle_message({"index": 0})
    dashboard = explorer.analysis.dashboard()
    images = dashboard.images(*dashboard.losses.iloc[0, :3])
    assert tab.images.html.count("data-key") == len(images) < len(dashboard.images())
    tab.heading.handle_message({"key": "all"})
    assert "All images" in tab.heading.html


def test_charts_of_one_side_follow_the_selected_side(tiny_run):
    explorer = wb.explore(tiny_run(), baseline=wb.Decision(nrf=0.9), live=True)
    explorer.tab_container.selected_index, tab = 3, explorer.tabs[3]
    debiased_tables = explorer.view.tables()
    explorer.controls.side.value = "baseline"
    tables = explorer.view.tables()
    expected = explorer.analysis.swap_sides().dashboard()
    for name in "threshold", "confusion", "histogram":
        assert tables[name].equals(expected.tables()[name])
        assert not tables[name].equals(debiased_tables[name])
        figure = json.loads(tab.plots[name].spec)
        assert figure["layout"]["title"]["text"].endswith("(baseline)")
        assert explorer.view.figures()[name].to_json() == (
            expected.figures()[name].to_json().replace("(debiased)", "(baseline)")
        )
    assert tables["losses"].equals(debiased_tables["losses"])
    for column, count in enumerate(tables["confusion"].iloc[0]):
        tab.plots["confusion"].handle_message({"index": [0, column]})
        assert explorer.state.filtered_images.table["relations"].sum() == count
    assert "by the baseline" in tab.heading.html
    explorer.image_controls.filters["predicate"].value = ""
    assert not explorer.state.is_filtered


def test_each_side_has_its_own_controls_on_every_tab(tiny_run):
    explorer = wb.explore(tiny_run(), tiny_run(loss="csl"), effect="none", nrf=0.5, live=True)
    controls = explorer.controls
    controls.side.value = "baseline"
    assert (controls.run.value, controls.threshold.value) == (0, None)
    controls.effect.value = "te"
    assert [graph.title for graph in explorer.view.graphs.values()][:2] == [
        "Baseline: TE (motifs, ce)",
        "Debiased: CSL+NRF (motifs, csl)",
    ]
    explorer.tab_container.selected_index = 1
    assert explorer.view.decision == wb.Decision("te")
    assert re.search("TE predicts.*Debiased.*NRF", explorer.tabs[1].summary.html)
    explorer.tab_container.selected_index = 2
    assert explorer.view.graph("before").title == "Before: TE (motifs, ce)"
    explorer.tab_container.selected_index = 3
    table = explorer.view.table()
    controls.swap.click()
    assert explorer.view.table().equals(table.iloc[:, ::-1])
    assert (controls.run.value, controls.threshold.value) == (1, 0.5)


def test_refused_value_is_reported_and_its_control_is_restored(tiny_run):
    explorer = wb.explore(tiny_run(), tau=0.33, live=True)
    for slider, value in (explorer.controls.adjustments["tau"], 7), (explorer.controls.top, 2.5):
        previous_value = slider.value
        with pytest.raises(wb.WorkbenchError):
            slider.value = value
        assert slider.value == previous_value
        assert f"got {value}" in explorer.state.error.html


def test_edits_undo_and_redo_one_at_a_time_and_exclude_invalid_ones(tiny_run):
    explorer = wb.explore(tiny_run(), live=True)
    explorer.tab_container.selected_index, tab = 2, explorer.tabs[2]
    states = [explorer.view.edits]
    corners = [corner.value for corner in tab.corners]
    for control, value in (tab.corners[0], corners[0] + 0.25), (tab.remove, True):
        control.value = value
        states.append(explorer.view.edits)
    assert states[1].boxes == ((tab.selected_box, (corners[0] + 0.25, *corners[1:])),)
    with pytest.raises(wb.WorkbenchError):
        tab.corners[1].value = float("nan")
    for button, index in (tab.undo, 1), (tab.undo, 0), (tab.redo, 1), (tab.reset, 0), (tab.undo, 1):
        button.click()
        assert explorer.view.edits == states[index]


def test_filters_restrict_stepping_and_select_the_matching_relation(tiny_run):
    explorer = wb.explore(tiny_run(), live=True)
    controls = explorer.image_controls
    controls.filters["predicate"].value, controls.filters["outcome"].value = "near", "missed"
    expected_ids = explorer.analysis.dashboard().images("near", outcome="missed").index
    visited_ids = []
    for _ in expected_ids:
        controls.step_buttons[1].click()
        scene = explorer.view
        visited_ids.append(scene.image)
        edges = scene.graph("truth").edges.assign(outcome=scene.table()["debiased"])
        missed = edges[(edges["predicate"] == "near") & (edges["outcome"] != "found")]
        assert list(scene.selection[1:]) in missed[["subject", "object"]].to_numpy().tolist()
    assert sorted(visited_ids) == sorted(expected_ids) != []


def test_paging_reaches_every_image(tiny_run, monkeypatch):
    monkeypatch.setattr(dashboard_tab, "PAGE_SIZE", 6)
    explorer = wb.explore(tiny_run(), live=True)
    explorer.tab_container.selected_index, tab = 3, explorer.tabs[3]
    listed_ids = re.findall('data-key="(.*?)"', tab.images.html)
    while link := re.search(r'data-key="(\d+)" tabindex="0">next', tab.heading.html):
        tab.heading.handle_message({"key": link[1]})
        listed_ids += re.findall('data-key="(.*?)"', tab.images.html)
    assert listed_ids == list(explorer.view.images().index)


def test_each_tab_saves_what_it_shows(tiny_run, tmp_path):
    explorer = wb.explore(tiny_run(), live=True)
    explorer.controls.effect.value = "te"
    explorer.tabs[0].ground_truth_checkbox.value = True
    explorer.tabs[0].graphs["debiased"].handle_message({"key": "2 0"})
    names = explorer.view.graph().box_names
    explorer.tab_container.selected_index = 2
    explorer.tabs[2].label.value = "kite"
    expected_texts = [
        ("Debiased: TE", "Ground truth"),
        (f"{names[2]} → {names[0]}", "TE = "),
        (f"{names[0]} relabelled as kite",),
        ("mR@100", "Reliability"),
    ]
    for index, texts in enumerate(expected_texts):
        explorer.tab_container.selected_index = index
        [page] = PdfReader(explorer.save(tmp_path / f"{index}.pdf")).pages
        assert all(text in page.extract_text() for text in texts)
        assert page.images or index in (1, 3)
    assert explorer.analysis.causal().box_names == (names[2], names[0])


def test_displayed_explorer_ranks_every_effect_in_the_background(tiny_run):
    explorer = wb.explore(tiny_run(), live=True)
    source = explorer.analysis.source
    assert not source._effect_rankings
    explorer._ipython_display_()
    prefetcher = explorer._prefetcher
    for _ in range(len(source.effects) + 2):  # each job is submitted when the previous one ends
        prefetcher._executor.submit(int).result()
    assert {decision.effect for decision in source._effect_rankings} == set(source.effects)


def test_exit_waits_for_no_pending_ranking(tiny_run, monkeypatch):
    explorer = wb.explore(tiny_run(), live=True)
    decisions, has_shut_down = [], threading.Event()

    def rank_until_shutdown(decision):
        decisions.append(decision)
        has_shut_down.wait(60)

    monkeypatch.setattr(explorer.analysis.source, "get_threshold_curve", rank_until_shutdown)
    explorer._ipython_display_()
    executor = explorer._prefetcher._executor
    executor.shutdown(wait=False)  # as at exit: submitted jobs still run, and new ones are refused
    has_shut_down.set()
    executor.shutdown()
    assert decisions == [wb.Decision("none")]


def test_each_benchmark_call_changes_the_figures(tmp_path, sent_specs):
    for change in create_slider_changes(12, BenchmarkPaths(tmp_path, tmp_path)):
        pages = []
        for _ in range(2):
            sent_specs.clear()
            change()
            pages.append([*sent_specs])
        assert pages[0]
        assert pages[0] != pages[1]


def test_under_papermill_the_notebook_is_static_and_small(tmp_path):
    assert not any(cell.get("outputs") for cell in nbformat.read(NOTEBOOK, 4).cells)
    settings = {"steps": 5, "feature_width": 16, "hidden_width": 16, "pair_width": 16}
    parameters = {"out": str(tmp_path), "settings": settings}
    executed = tmp_path / "executed.ipynb"
    notebook = papermill.execute_notebook(
        NOTEBOOK, executed, parameters, cwd=tmp_path, progress_bar=False
    )
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    kinds = [kind for output in outputs for kind in output.get("data", {})]
    assert kinds.count("application/vnd.plotly.v1+json") >= 11
    assert not [kind for kind in kinds if "widget" in kind]
    assert "widgets" not in notebook.metadata
    assert executed.stat().st_size < 3e6
