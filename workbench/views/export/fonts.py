"""Fonts for matplotlib figures, whose default font lacks most scripts."""

import base64
import html
import io
import logging
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from fontTools import subset
from fontTools.ttLib import TTFont
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.text import Text

from workbench.common.errors import WorkbenchError, format_list

PLACEHOLDER_FAMILY = "Last Resort"  # matplotlib's own font, with a box for every character


@contextmanager
def suppress_font_warnings() -> Iterator[None]:
    """Silence matplotlib on missing glyphs, which `check_characters` reports, and font weights."""

    def is_reported(record: logging.LogRecord) -> bool:
        return "Failed to find font weight" not in record.getMessage()

    logger = logging.getLogger(font_manager.__name__)
    logger.addFilter(is_reported)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from")
            yield
    finally:
        logger.removeFilter(is_reported)


@suppress_font_warnings()
def assign_fonts(figure: Figure) -> set[str]:
    """Give each text of `figure` the installed fonts that have the characters its own font lacks.

    Returns:
        The characters that no installed font has.
    """
    missing_by_text = {
        text: missing
        for text in figure.findobj(Text)
        if (missing := _find_missing_characters(set(text.get_text()), text.get_fontproperties()))
    }
    missing = set[str]().union(*missing_by_text.values())
    families = []
    for family in _list_families() if missing else ():
        remaining = _find_missing_characters(missing, FontProperties(family=[family]))
        if remaining != missing:
            families.append(family)
        missing = remaining
        if not missing:
            break
    for text in missing_by_text:
        text.set_fontfamily([*text.get_fontfamily(), *families])
    return missing


def _find_missing_characters(characters: set[str], properties: FontProperties) -> set[str]:
    font = get_font(findfont(properties))
    return {
        character
        for character in characters
        if not font.get_char_index(ord(character)) and not _is_invisible(character)
    }


def _is_invisible(character: str) -> bool:
    is_selector = unicodedata.name(character, "").startswith("VARIATION SELECTOR")
    return is_selector or unicodedata.category(character) in ("Cc", "Cf")


def _list_families() -> list[str]:
    """List the installed font families, sans-serif first."""
    # matplotlib caches its font list on disk, and so misses fonts that were installed later.
    cached_paths = {font.fname for font in fontManager.ttflist}
    for path in set(font_manager.findSystemFonts()) - cached_paths:
        with suppress(OSError, RuntimeError):  # a damaged font, or one with bitmaps only
            fontManager.addfont(path)
    names = {
        font.name for font in fontManager.ttflist if not font.name.startswith(PLACEHOLDER_FAMILY)
    }
    return sorted(names, key=lambda name: ("Sans" not in name, name))


@suppress_font_warnings()
def embed_svg_fonts(svg: bytes, figure: Figure) -> bytes:
    """Add to the SVG file of `figure` a subset of each font that its text elements name."""
    characters_by_font: dict[tuple[str, int, str], set[str]] = defaultdict(set)
    for text in figure.findobj(Text):
        remaining = set(text.get_text())
        for family in text.get_fontfamily() if remaining else ():
            properties = text.get_fontproperties().copy()
            properties.set_family([family])
            missing = _find_missing_characters(remaining, properties)
            if missing != remaining:
                path = findfont(properties)
                weight = "bold" if properties.get_weight() == "bold" else "normal"
                characters_by_font[path, path.face_index, weight] |= remaining - missing
            remaining = missing
    rules = [
        _render_font_face(*font, characters) for font, characters in characters_by_font.items()
    ]
    return svg.replace(b"</style>", html.escape("".join(rules), False).encode() + b"</style>", 1)


def _render_font_face(path: Any, face_index: int, weight: str, characters: set[str]) -> str:
    # FFTM is FontForge's timestamp table, about which the subsetter would warn.
    options = subset.Options(drop_tables=[*subset.Options().drop_tables, "FFTM", "meta"])
    subsetter = subset.Subsetter(options)
    subsetter.populate(text="".join(characters))
    buffer = io.BytesIO()
    with TTFont(str(path), fontNumber=face_index, recalcTimestamp=False) as font:
        subsetter.subset(font)
        font.flavor = "woff"
        font.save(buffer)
    source = f"url(data:font/woff;base64,{base64.b64encode(buffer.getvalue()).decode()})"
    family = get_font(path).family_name
    return f"@font-face{{font-family:{family!r};font-weight:{weight};src:{source}}}"


def check_characters(missing: set[str], file_format: str) -> None:
    """Reject a format that would show the `missing` characters of `assign_fonts` as empty boxes.

    Raises:
        WorkbenchError: `missing` is not empty, and `file_format` is not "svg".
    """
    if missing and file_format != "svg":
        raise WorkbenchError(
            f"No installed font has the characters {format_list(sorted(missing))}, so the figure "
            f"cannot be saved as {file_format.upper()}. Install a font that has them, such as one "
            "of the Noto family, or save it as SVG, whose text uses the viewer's fonts: with a "
            ".svg path, or for a table with svg=True or --svg."
        )
