"""The explorer in real JupyterLab, in Chromium."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import workbench as wb
from tests.support.jupyter_lab import (
    BROWSER_FLAGS,
    TIMEOUT_SECONDS,
    execute_lab_command,
    run_notebook,
    serve_jupyterlab,
    write_notebook,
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
    REPOSITORY_ROOT,
)
from tests.support.stub_detector import write_stub_image

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on PATH")
RECORD_ALERTS_SCRIPT = """() => {
    window.alerts = [];
    const note = () => document.querySelectorAll(".wb-explorer [role=alert]")
        .forEach((alert) => alerts.push(alert.textContent));
    new MutationObserver(note).observe(document.body, { childList: true, subtree: true });
    note();
}"""
# anywidget waits two seconds for a widget's script, which a page that is loading can exceed.
EXPIRE_ANYWIDGET_TIMEOUT_SCRIPT = """{
    const createTimeout = AbortSignal.timeout.bind(AbortSignal);
    AbortSignal.timeout = (delay) => (delay === 2000 ? {
        addEventListener: (_, listener) => listener(),
    } : createTimeout(delay));
}"""
expect.set_options(timeout=1000 * TIMEOUT_SECONDS / 4)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="module")
def analysis(root):
    run = train_markup_run(root / "run")
    return wb.Analysis(run, image=find_markup_image(run))


@pytest.fixture(scope="module")
def notebook(root, analysis):
    with serve_jupyterlab(root) as address, sync_playwright() as playwright:
        write_notebook(
            root / "notebooks" / "explorer.ipynb",
            f"import sys; sys.path.insert(0, {str(REPOSITORY_ROOT)!r})\n"
            "import workbench as wb\n"
            "from tests.support.markup_names import build_markup_dataset\n"
            f"explorer = wb.explore(wb.Run({str(root / 'run')!r}, build_markup_dataset()))\n"
            "explorer",
            "from tests.support.stub_detector import detect_objects\n"
            "from workbench.detection.open_vocabulary import OpenVocabularyDetector\n"
            "OpenVocabularyDetector._detect_batch = detect_objects\n"
            "uploader = wb.upload()\n"
            "uploader",
        )
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=BROWSER_FLAGS)
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        run_notebook(page, address("explorer.ipynb"))
        page.wait_for_selector(".wb-debiased .annotation, .jp-RenderedText[data-mime-type*=error]")
        page.evaluate(RECORD_ALERTS_SCRIPT)
        yield page
        browser.close()


@pytest.fixture
def page(notebook, analysis):
    """Open a fixed image's scene under TDE. Any displayed error fails the test."""
    open_tab(notebook, "Scene")
    type_into(notebook, ".wb-nrf [type=text]", "off")
    notebook.locator(".wb-effect select").select_option(label="TDE: total direct effect")
    type_into(notebook, ".wb-image input", analysis.image)
    expect(notebook.locator(".wb-caption")).to_contain_text(f"image {analysis.image}:")
    expect(locate_label(notebook, "debiased", "Debiased: TDE")).to_be_visible()
    yield notebook
    assert notebook.evaluate("alerts.splice(0)") == []


def open_tab(page, title):
    page.locator(".wb-explorer .lm-TabBar-tab", has_text=title).click()


def type_into(page, selector, text):
    page.locator(selector).fill(text)
    page.locator(selector).press("Enter")


def locate_label(page, plot, text):
    return page.locator(f".wb-{plot} .annotation").filter(
        has_text=re.compile(f"^{re.escape(text)}$")
    )


def drag_element(page, locator, x_offset, y_offset=0):
    locator.hover(force=True)
    box = locator.bounding_box()
    page.mouse.down()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.mouse.move(x + x_offset, y + y_offset, steps=4)
    page.mouse.up()


def click_point(page, plot, locator, **position):
    """Wait for the hover before clicking, because Plotly clicks the hovered point."""
    locator.hover(force=True, **position)
    expect(page.locator(f".wb-{plot} .hoverlayer > *").first).to_be_attached()
    page.mouse.down()
    page.mouse.up()


def evaluate_in_kernel(page, expression):
    """Return the repr of a Python expression in the notebook's kernel."""
    script = """async (expression) => {
        const { kernel } = jupyterapp.shell.currentWidget.sessionContext.session;
        const request = { code: "", user_expressions: { result: expression } };
        return (await kernel.requestExecute(request).done).content.user_expressions.result;
    }"""
    result = page.evaluate(script, expression)
    assert result["status"] == "ok", result
    return result["data"]["text/plain"]


def download_file(page, file_format):
    with page.expect_download() as download:
        page.locator(".wb-save button", has_text=file_format).last.click()
    return download.value


def test_controls_and_debiased_graph_fit_a_small_window(page):
    expect(page.locator("#filebrowser")).to_be_visible()
    page.set_viewport_size({"width": 1366, "height": 650})  # a 768-pixel screen, less the toolbars
    page.locator(".wb-explorer").evaluate("element => element.scrollIntoView()")
    for selector in ".wb-top", ".wb-nrf", ".wb-foreground", ".wb-debiased", ".wb-save":
        expect(page.locator(selector)).to_be_in_viewport(ratio=0.99)
    page.set_viewport_size({"width": 1366, "height": 768})


def test_each_side_has_its_own_decision(page):
    page.locator(".wb-side button", has_text="Baseline").click()
    expect(page.locator(".wb-effect select")).to_have_value("no effect")
    page.locator(".wb-effect select").select_option(label="TE: total effect")
    expect(locate_label(page, "baseline", "Baseline: TE")).to_be_attached()
    expect(locate_label(page, "debiased", "Debiased: TDE")).to_be_visible()
    page.locator(".wb-effect select").select_option(label="no effect")
    page.locator(".wb-side button", has_text="Debiased").click()
    expect(page.locator(".wb-effect select")).to_have_value("TDE: total direct effect")


def test_threshold_and_effect_update_scene_and_dashboard(page, analysis):
    node = locate_label(page, "debiased", analysis.scene().graph().box_names[0])
    position = node.locator("text").evaluate("text => text.parentNode.getAttribute('transform')")
    drag_element(page, page.locator(".wb-nrf [type=range]"), -300)
    expect(locate_label(page, "debiased", "No pair clears the threshold.")).to_be_visible()
    expect(page.locator(".wb-relations")).to_contain_text("filtered")

    type_into(page, ".wb-nrf [type=text]", "0.9")
    page.locator(".wb-effect select").select_option(label="TE: total effect")
    expect(locate_label(page, "debiased", "Debiased: TE+NRF(0.9)")).to_be_visible()
    moved = node.locator("text").evaluate("text => text.parentNode.getAttribute('transform')")
    assert moved == position

    open_tab(page, "Causal graph")
    expect(locate_label(page, "diagram", "TE = Y(x, z) − Y(x̄, z̄)")).to_be_visible()
    open_tab(page, "Dashboard")
    for nrf in 0.9, 0.6:
        type_into(page, ".wb-nrf [type=text]", str(nrf))
        scores = analysis.source.run.evaluate(wb.Decision("te", nrf))
        for metric in "R@100", "mR@100", "precision", "F1":
            tile = page.locator(f'.wb-headline [data-metric="{metric}"] .value')
            expect(tile).to_have_text(f"{scores[metric]:.1f}")
        expect(page.locator(".wb-recall .legend")).to_contain_text(f"TE+NRF({nrf})")


def test_typed_values_are_used_exactly_or_refused(page, analysis):
    open_tab(page, "Dashboard")
    values = {"tau": 0.33, "strength": 0.512, "foreground": 1, "nrf": 0.999}
    for name, value in values.items():
        type_into(page, f".wb-{name} [type=text]", str(value))
    legend = page.locator(".wb-recall .legend")
    expect(legend).to_contain_text("TDE(0.512)+LA(0.33)+FG+NRF(0.999)")
    for name, value in values.items():
        expect(page.locator(f".wb-{name} [type=text]")).to_have_value(str(value))
    scores = analysis.source.run.evaluate(wb.Decision("tde", **values))
    tile = page.locator('.wb-headline [data-metric="mR@100"] .value')
    expect(tile).to_have_text(f"{scores['mR@100']:.1f}")
    type_into(page, ".wb-tau [type=text]", "7")
    expect(page.locator(".wb-explorer [role=alert]")).to_contain_text("tau must be from 0 to 4")
    expect(page.locator(".wb-tau [type=text]")).to_have_value("0.33")
    del values["nrf"]
    for name in values:
        type_into(page, f".wb-{name} [type=text]", str(getattr(wb.Decision(), name)))
    expect(page.locator(".wb-recall .legend")).not_to_contain_text("FG")
    page.evaluate("alerts.splice(0)")


def test_edge_click_selects_the_pair_on_every_tab(page, analysis):
    scene = analysis.scene()
    graph = scene.graph()
    labels = [*graph.build_drawing().labels]
    current = "{} {}".format(*scene.resolve_pair(scene.default_selection))
    index = next(
        index for index, annotation in enumerate(labels) if annotation.key not in ("", current)
    )
    page.locator(f'.wb-debiased .annotation[data-index="{index}"]').click()
    subject, object_ = (graph.box_names[int(box)] for box in labels[index].key.split())
    for name, color in (subject, "rgb(240, 228, 66)"), (object_, "rgb(86, 180, 233)"):
        expect(locate_label(page, "overlay", name).locator("rect.bg")).to_have_css("fill", color)
    open_tab(page, "Causal graph")
    expect(page.locator(".wb-summary")).to_contain_text(f"{subject} → {object_}")
    open_tab(page, "What if")
    expect(page.locator(".wb-box select")).to_have_value(object_)


def test_chart_click_filters_images_and_row_click_opens_image(page, analysis):
    dashboard = analysis.dashboard()
    open_tab(page, "Dashboard")
    confusion, cells = dashboard.tables()["confusion"], page.locator(".wb-confusion .hm image")
    box, column = cells.bounding_box(), confusion.iloc[0].argmax()
    x_offset = box["width"] * (column + 0.5) / confusion.shape[1]
    click_point(page, "confusion", cells, position={"x": x_offset, "y": 5})
    text = f"“{confusion.index[0]}”, predicted as “{confusion.columns[column]}”"
    expect(page.locator(".wb-selection")).to_contain_text(text)

    recalls = dashboard.tables()["recall"]
    best = int(recalls["baseline"].argmax())
    click_point(page, "recall", page.locator(".wb-recall .bars .point").nth(best))
    images = dashboard.images(recalls.index[best])
    expect(page.locator(".wb-selection")).to_contain_text(f"“{recalls.index[best]}”: {len(images)}")
    expect(page.locator(".wb-images td:first-child")).to_have_text([*images.index])
    page.locator(".wb-images tbody tr").last.click()
    expect(page.locator(".wb-caption")).to_be_visible()
    expect(page.locator(".wb-caption")).to_contain_text(f"image {images.index[-1]}:")
    expect(page.locator(".wb-relations .selected b").first).to_have_text(recalls.index[best])
    expect(page.locator(".wb-position")).to_contain_text(f"{len(images)} of {len(images)}")
    page.locator(".wb-position u").click()
    expect(page.locator(".wb-filter-predicate select")).to_have_value("any predicate")


def test_what_if_applies_undoes_and_saves_edits(page):
    open_tab(page, "What if")
    expect(page.locator(".wb-edits")).to_contain_text("Nothing is edited yet.")
    page.locator(".wb-label select").select_option("kite")
    expect(page.locator(".wb-edits")).to_contain_text("relabelled as kite")
    expect(page.locator(".wb-editor")).to_contain_text("kite")
    top = page.locator(".wb-y1 input").input_value()
    drag_element(page, page.locator(".wb-editor .shapelayer path").last, 0, -30)
    expect(page.locator(".wb-edits")).to_contain_text("moved")
    expect(page.locator(".wb-y1 input")).not_to_have_value(top)
    page.locator(".wb-undo").click()
    expect(page.locator(".wb-y1 input")).to_have_value(top)
    download = download_file(page, "SVG")
    assert download.suggested_filename.startswith("what-if-test-")
    content = download.path().read_text()
    assert ("relabelled as kite" in content, " moved" in content) == (True, False)
    page.locator(".wb-redo").click()
    expect(page.locator(".wb-edits")).to_contain_text("moved")
    page.get_by_label("Wipe X").check()
    expect(locate_label(page, "after", "The effect is zero: no relation.")).to_be_visible()
    expect(page.locator(".wb-edits")).to_contain_text("X wiped in both terms")
    page.locator(".wb-reset").click()
    expect(page.locator(".wb-edits")).to_contain_text("Nothing is edited yet.")


def test_names_are_not_parsed_as_html_or_tex(page):
    page.get_by_label("Show the ground truth").check()
    for part in "overlay", "baseline", "debiased", "truth", "relations":
        for name in HTML_CLASS, TEX_CLASS:
            expect(page.locator(f".wb-{part}")).to_contain_text(name)
    open_tab(page, "Dashboard")
    for part in "recall", "confusion":
        for name in HTML_PREDICATE, TEX_PREDICATE:
            expect(page.locator(f".wb-{part}")).to_contain_text(name)
    expect(page.locator(".wb-explorer mjx-container")).to_have_count(0)


def test_an_error_in_a_callback_is_shown_until_the_next_change(page):
    type_into(page, ".wb-image input", "no such image")
    alert = page.locator(".wb-explorer [role=alert]")
    expect(alert).to_have_text("There is no image with the id 'no such image'.")
    page.locator(".wb-next").click()
    expect(alert).to_have_count(0)
    assert "no such image" in page.evaluate("alerts.splice(0)")[0]


def test_every_tab_works_after_a_slow_reload_and_the_saved_notebook_is_small(page, root):
    execute_lab_command(page, "docmanager:save")
    page.add_init_script(EXPIRE_ANYWIDGET_TIMEOUT_SCRIPT)
    page.reload()
    page.wait_for_selector(".wb-debiased .annotation")
    page.evaluate(RECORD_ALERTS_SCRIPT)
    page.locator(".wb-effect select").select_option(label="NDE: natural direct effect")
    plots = {"Causal graph": "diagram", "What if": "before", "Dashboard": "recall"}
    for title, plot in plots.items():
        open_tab(page, title)
        expect(page.locator(f".wb-{plot}")).to_contain_text("NDE")
    expect(page.locator(".wb-snapshot").first).to_be_hidden()
    execute_lab_command(page, "docmanager:save")
    saved = root / "notebooks" / "explorer.ipynb"
    state = json.dumps(json.loads(saved.read_bytes())["metadata"]["widgets"])
    assert "Reliability" in state
    assert saved.stat().st_size < 2e6


def test_upload_is_exported_and_figures_outlive_the_kernel(notebook, root):
    """This is the last test, because it ends the kernel that the others use."""
    page = notebook
    execute_lab_command(page, "notebook:run-all-cells")  # a reloaded page updates no old output
    expect(page.locator(".jp-InputPrompt").last).to_contain_text("4")
    page.locator(".wb-upload input").set_input_files(write_stub_image(root / "mine.png"))
    expect(page.locator(".wb-caption").last).to_contain_text("image mine:")
    assert evaluate_in_kernel(page, "uploader.view.image") == "'mine'"
    assert download_file(page, "PNG").suggested_filename == "scene-mine.png"
    snapshots = page.locator(".wb-snapshot")
    expect(snapshots.locator("img")).to_have_count(6)

    page.evaluate(
        "async () => { await jupyterapp.shell.currentWidget.sessionContext.restartKernel() }"
    )
    expect(page.locator(".wb-status")).to_contain_text(["Run this cell again"] * 2)
    page.locator(".wb-upload input").set_input_files(root / "mine.png")
    expect(page.locator(".wb-upload")).not_to_contain_text("Working")
    expect(page.locator(".wb-debiased .annotation").last).to_be_visible()

    execute_lab_command(page, "docmanager:save")
    page.reload()
    widget_errors = page.get_by_text("model not found")
    expect(widget_errors).to_have_count(2, timeout=1000 * TIMEOUT_SECONDS)
    expect(widget_errors.filter(visible=True)).to_have_count(0)
    for snapshot in snapshots.first, snapshots.last:
        expect(snapshot).to_contain_text("Run this cell again")
        expect(snapshot.locator("img").last).to_be_visible()
        assert snapshot.locator("img").last.evaluate("image => image.naturalWidth") > 400
