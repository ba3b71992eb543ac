"""HTML fragments with escaping. Styles are inline, so that a fragment needs no style sheet."""

import base64
import html
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from typing import Self

from workbench.common.escaping import escape_html
from workbench.views import colors

FONT_FAMILY = "system-ui, -apple-system, Segoe UI, Helvetica, Arial, sans-serif"


class Html(str):
    """A string that is already HTML. The functions of this module escape every other value."""

    def _repr_html_(self) -> str:
        return str(self)


class EmphasizedText(str):
    """Plain text in which every renderer shows the (start, end) character `spans` in bold."""

    spans: Sequence[tuple[int, int]]

    def __new__(cls, text: str, spans: Sequence[tuple[int, int]] = ()) -> Self:
        """Create the text. The spans are in increasing order, and do not overlap."""
        instance = super().__new__(cls, text)
        instance.spans = spans
        return instance


def split_emphasis(text: str) -> list[tuple[str, bool]]:
    """Split any string into its consecutive parts, each with whether it is bold."""
    spans = text.spans if isinstance(text, EmphasizedText) else ()
    offsets = [0, *chain.from_iterable(spans), len(text)]
    return [
        (text[start:end], index % 2 == 1) for index, (start, end) in enumerate(pairwise(offsets))
    ]


def escape_text(value: object) -> Html:
    """Convert `value` to HTML that displays it literally. A float gets two decimals."""
    if isinstance(value, Html):
        return value
    if isinstance(value, EmphasizedText):
        parts = split_emphasis(value)
        return join_html(*(render_bold(text) if is_bold else text for text, is_bold in parts))
    return Html(f"{value:.2f}" if isinstance(value, float) else escape_html(str(value)))


def join_html(*parts: object) -> Html:
    """Escape and concatenate `parts`."""
    return Html("".join(map(escape_text, parts)))


def render_bold(*parts: object) -> Html:
    """Render `parts` in bold."""
    return Html(f"<b>{join_html(*parts)}</b>")


def render_paragraph(*parts: object) -> Html:
    """Render `parts` as a paragraph."""
    return Html(f'<p style="margin:4px 0;font-size:13px;line-height:1.4">{join_html(*parts)}</p>')


def render_note(*parts: object) -> Html:
    """Render `parts` as a block of small, muted text."""
    style = "font-size:11px;line-height:1.4;opacity:0.75"
    return Html(f'<div style="{style}">{join_html(*parts)}</div>')


def render_badge(text: object, fill: str) -> Html:
    """Render `text` on a rounded background of the color `fill`."""
    style = f"background:{fill};color:{colors.DARK};padding:0 4px;border-radius:3px"
    return render_nowrap(Html(f'<span style="{style}">{escape_text(text)}</span>'))


def render_nowrap(text: object) -> Html:
    """Render `text` without line wrapping."""
    return Html(f'<span style="white-space:nowrap">{escape_text(text)}</span>')


def render_metric_tiles(metrics: Iterable[tuple[str, str, str]]) -> Html:
    """Render a row of large numbers, from the name, value and note of each."""
    tile_style = f"flex:1;padding:6px 10px;border:1px solid {colors.GRID};border-radius:6px"
    value_style = "font-size:22px;line-height:1.25;font-weight:600"
    tiles = "".join(
        f'<div style="{tile_style}" data-metric="{html.escape(name)}">{render_note(name)}'
        f'<div class="value" style="{value_style}">{escape_text(value)}</div>'
        f"{render_note(note)}</div>"
        for name, value, note in metrics
    )
    return Html(f'<div style="display:flex;gap:8px;margin:4px 0">{tiles}</div>')


def encode_data_uri(content: bytes, subtype: str) -> str:
    """Encode an image as a data URI. `subtype` is a MIME subtype, such as "png" or "svg+xml"."""
    return f"data:image/{subtype};base64,{base64.b64encode(content).decode()}"


def render_page_head(title: str, css: str) -> str:
    """Render an HTML document up to the start of its body. The closing tags are optional."""
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        f"<title>{html.escape(title)}</title><style>{css}</style>\n<body>"
    )
