"""Exported figures with characters that matplotlib's default font lacks."""

import io
from dataclasses import replace

import matplotlib
import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from PIL import Image

import workbench as wb
from tests.support.builders import ON, build_predictions, build_scene, evaluate_images
from workbench.views.drawing.shapes import Drawing, Label

NAME = "在上面"


@pytest.fixture(autouse=True)
def system_font_paths(monkeypatch):
    """Hide this machine's fonts. A path that a test appends is an installed font."""
    manager, paths = font_manager.fontManager, []
    bundled = [x for x in manager.ttflist if x.fname.startswith(matplotlib.get_data_path())]
    monkeypatch.setattr(manager, "ttflist", bundled)
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: paths)
    return paths


@pytest.fixture(scope="module")
def square_font(tmp_path_factory):
    """A font that draws each character of NAME as a filled square."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for point in (0, 900), (900, 900), (900, 0):
        pen.lineTo(point)
    pen.closePath()
    builder = FontBuilder(1000)
    builder.setupGlyphOrder([".notdef", "square"])
    builder.setupCharacterMap(dict.fromkeys(map(ord, NAME), "square"))
    builder.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "square": pen.glyph()})
    builder.setupHorizontalMetrics({".notdef": (1000, 0), "square": (1000, 0)})
    builder.setupHorizontalHeader(ascent=900, descent=-100)
    builder.setupNameTable({"familyName": "Squares", "styleName": "Regular", "psName": "Squares"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path := tmp_path_factory.mktemp("fonts") / "squares.ttf")
    return str(path)


def render_label(file_format):
    drawing = Drawing(200, 100)
    drawing.labels.append(Label(np.array([100, 50]), NAME, size=41))
    return io.BytesIO(drawing.render_file(file_format, dpi=72))


def build_comparison():
    targets = build_scene([(0, 1, ON)])
    scores = evaluate_images((targets, build_predictions(targets, [(0, 1, ON, 1)])))
    return wb.Comparison({"a": replace(scores, predicates=("background", NAME, "b", "c"))})


def test_a_newly_installed_font_draws_the_characters(system_font_paths, square_font, tmp_path):
    (damaged := tmp_path / "damaged.ttf").write_text("not a font")
    system_font_paths += [square_font, str(damaged)]
    pixels = np.asarray(Image.open(render_label("png")).convert("L"))
    assert (pixels < 128).sum() == pytest.approx(3 * (0.9 * 40) ** 2, rel=0.1)
    build_comparison().save(tmp_path)
    assert b"Squares" in (tmp_path / "recall-by-predicate.pdf").read_bytes()


@pytest.mark.filterwarnings("error")
def test_without_a_font_only_svg_is_written(tmp_path):
    message = "characters 上, 在, 面.*SVG"
    with pytest.raises(wb.WorkbenchError, match=message):
        render_label("png")
    assert NAME in render_label("svg").getvalue().decode()

    comparison = build_comparison()
    with pytest.raises(wb.WorkbenchError, match=message):
        comparison.save(tmp_path)
    assert not list(tmp_path.iterdir())
    assert "data:image/svg+xml" in comparison._repr_html_()
    comparison.save(tmp_path, svg=True)
    assert NAME in (tmp_path / "recall-by-predicate.svg").read_text()
    assert "(recall-by-predicate.svg)" in (tmp_path / "recall-by-predicate.md").read_text()
