"""Views as SVG, PDF and PNG files."""

import base64
import io
import json
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import pytest
from fontTools.ttLib import TTFont
from PIL import Image
from pypdf import PdfReader

import workbench as wb
from tests.support.paths import CASES_DIRECTORY
from tests.support.pdf_files import read_pdf_font_types, read_pdf_text
from workbench.views import colors, theme
from workbench.views.drawing.shapes import Drawing, Label
from workbench.views.export.base import PanelGrid
from workbench.views.tables.table import Table

NAMES = ["στην κορυφή", "над", "$a$ <b> & co"]


def build_bar_chart(values=(1, 2, 4)):
    names = [theme.escape_plotly_text(name) for name in NAMES]
    return theme.build_figure([{"type": "bar", "x": names, "y": list(values)}], "title")


def test_predict_writes_a_vector_pdf_with_embedded_fonts(cli, tmp_path):
    case = CASES_DIRECTORY / "graph-pdf"
    expected = json.loads((case / "expected.json").read_text())
    path = tmp_path / "graph.pdf"
    cli("predict", case / "photo.jpg", "--boxes", case / "boxes.csv", "--out", path)
    pages = PdfReader(path).pages
    assert len(pages) == expected["page_count"]
    assert all(label in read_pdf_text(path) for label in expected["labels"])
    assert read_pdf_font_types(path) == {"/CIDFontType2"}
    with Image.open(case / "photo.jpg") as photo:
        assert [image.image.size for image in pages[0].images] == [photo.size]
    assert sum(operator == b"l" for _, operator in pages[0].get_contents().operations) > 20


@pytest.mark.parametrize(
    "view",
    [
        build_bar_chart(),
        Drawing(300, 90, labels=[Label((150, 15 + 30 * i), name) for i, name in enumerate(NAMES)]),
        Table.from_frame(pd.DataFrame({"name": NAMES, "value": [0.5, 1.0, 2.0]}), "title"),
    ],
    ids=["chart", "drawing", "table"],
)
def test_names_stay_text_in_embedded_fonts(view, tmp_path):
    view.save(tmp_path / "view.pdf")
    assert all(name in read_pdf_text(tmp_path / "view.pdf") for name in NAMES)
    assert read_pdf_font_types(tmp_path / "view.pdf") == {"/CIDFontType2"}

    view.save(tmp_path / "view.SVG")
    root = ElementTree.parse(tmp_path / "view.SVG").getroot()
    assert set(NAMES) <= {element.text for element in root.iterfind(".//{*}text")}
    embedded_characters = set()
    for content in re.findall(r"font/woff;base64,([^)]+)", root.find(".//{*}style").text):
        font = TTFont(io.BytesIO(base64.b64decode(content)))
        embedded_characters |= set(map(chr, font.getBestCmap()))
    assert set("".join(NAMES)) <= embedded_characters


def test_bar_heights_are_proportional_to_the_values():
    image = Image.open(io.BytesIO(build_bar_chart().render_file("png", dpi=72)))
    is_bar = (np.asarray(image)[..., :3] == list(bytes.fromhex(colors.BLUE[1:]))).all(2)
    heights = is_bar.sum(0)
    bar_heights = [heights[round(image.width * fraction)] for fraction in (0.2, 0.52, 0.84)]
    assert np.divide(bar_heights, bar_heights[0]) == pytest.approx([1, 2, 4], rel=0.03)


def test_the_same_view_gives_the_same_file():
    for file_format in "svg", "pdf":
        first, second = (build_bar_chart().render_file(file_format) for _ in range(2))
        assert first == second


def test_a_refused_export_writes_nothing(tmp_path):
    (user_file := tmp_path / "mine.pdf").write_text("mine")
    with pytest.raises(wb.WorkbenchError, match=r"mine\.pdf"):
        build_bar_chart().save(user_file)
    with pytest.raises(wb.WorkbenchError, match=r"'gif'.*svg, pdf, png"):
        build_bar_chart().save(tmp_path / "chart.gif")
    with pytest.raises(wb.WorkbenchError, match="'pie'"):
        PanelGrid([[go.Figure(go.Pie(values=[1]))]]).save(tmp_path / "pie.png")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_html_page_names_the_model_and_the_effect(cli, tmp_path):
    case, path = CASES_DIRECTORY / "graph-pdf", tmp_path / "graph.html"
    cli("predict", case / "photo.jpg", boxes=case / "boxes.csv", effect="tde", nrf=0.9, out=path)
    expected = "Model: MOTIFS SUM (the shipped model). Task: PredCls. Effect: TDE (total direct"
    assert expected in path.read_text()
    assert "TDE+NRF(0.9)" in path.read_text()
