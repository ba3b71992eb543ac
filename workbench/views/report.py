"""The HTML report: executed notebooks as one self-contained page."""

import html
import re
from collections.abc import Sequence
from typing import Any

import pandas as pd
import plotly.io
from latex2mathml.converter import convert
from markdown_it import MarkdownIt
from mdit_py_plugins.dollarmath import dollarmath_plugin
from plotly.offline import get_plotlyjs

from workbench.views import glossary, markup
from workbench.views.report_summary import render_summary

PLOTLY_MIME_TYPE = "application/vnd.plotly.v1+json"
COLLAPSED_DEFINITIONS_PATTERN = re.compile(
    f'<details class="{glossary.DEFINITIONS_CLASS}">.*?</details>', re.DOTALL
)
PAGE_CSS = """
body { font: 16px/1.55 system-ui, sans-serif; color: #1f2328; max-width: 1080px;
       margin: 2em auto; padding: 0 1.5em }
section { border-top: 1px solid #d0d7de; margin-top: 2.5em }
section > p, section > ul, section > ol { max-width: 48em }
aside { border-left: 4px solid #bf8700; background: #fff8c5; margin-top: 1.5em; padding: .6em 1em }
aside p { margin: 0 }
.finding { max-width: 48em }
.definitions { font-size: 13px; color: #59636e; border-left: 3px solid #d0d7de; margin: .8em 0;
               padding-left: 1em; columns: 28em }
.definitions > div { break-inside: avoid; margin-bottom: .25em }
aside ul { margin: .3em 0 }
nav a { margin-right: 1.5em; white-space: nowrap }
table { border-collapse: collapse; border: 0; margin: 1em 0; font-size: 14px;
        font-variant-numeric: tabular-nums }
th, td { border: 0; border-bottom: 1px solid #d0d7de; padding: .25em .8em; text-align: left }
.output { overflow-x: auto }
.output > table { font-size: 14px !important }
img { max-width: 100% }
math[display=block] { margin: 1em 0; font-size: 1.1em; max-width: 44em }
"""


def _render_mathml(latex: str, options: dict[str, Any]) -> str:
    # Browsers render MathML natively; MathJax would need the network.
    # Without a math font they drop the bar of a lowercase letter, but not a combining macron.
    latex = re.sub(r"\\bar\{(\w)\}", "\\\\text{\\1\N{COMBINING MACRON}}", latex)
    return convert(latex, display="block" if options["display_mode"] else "inline")


_MARKDOWN = MarkdownIt("commonmark").enable("table").use(dollarmath_plugin, renderer=_render_mathml)


def render_report(
    title: str,
    notebooks: Sequence[Any],
    warnings: Sequence[str] = (),
    rows: pd.DataFrame | None = None,
) -> str:
    """Render the prose and the outputs of each notebook, without its code.

    Each term of the glossary is defined below the text or the output in which it first appears.

    Args:
        title: The page's heading.
        notebooks: Executed notebooks.
        warnings: Caveats of the scores, listed at the top.
        rows: The rows of results.csv, from which the opening summary is computed.
    """
    items = "".join(f"<li>{html.escape(warning)}</li>" for warning in warnings)
    notice = f"<aside><b>Some scores have warnings</b><ul>{items}</ul></aside>" if items else ""
    links = [
        f'<a href="#part-{number}">{html.escape(_get_heading(notebook))}</a>'
        for number, notebook in enumerate(notebooks)
    ]
    defined_terms: set[glossary.Term] = set()
    summary: str = "" if rows is None else render_summary(rows)
    if summary:
        summary = _define_terms(summary, defined_terms)
        summary = f'<section id="summary"><h1>Summary</h1>{summary}</section>'
    sections = []
    for number, notebook in enumerate(notebooks):
        fragments = [fragment for cell in notebook.cells for fragment in _render_cell(cell)]
        body = "".join(_define_terms(fragment, defined_terms) for fragment in fragments)
        sections.append(f'<section id="part-{number}">{body}</section>')
    return (
        f"{markup.render_page_head(title, PAGE_CSS)}<h1>{html.escape(title)}</h1>"
        f"<nav>{' '.join(links)}</nav>{summary}{notice}"
        f"<script>{get_plotlyjs()}</script>{''.join(sections)}\n"
    )


def _define_terms(fragment: str, defined_terms: set[glossary.Term]) -> str:
    """Append to HTML the definitions of its new terms, and add those to `defined_terms`."""
    fragment = COLLAPSED_DEFINITIONS_PATTERN.sub("", fragment)
    # A chart's script has its title and legend, but also plotly's own words.
    chart_texts = re.findall(r'"(?:name|text)": ?"([^"]*)"', fragment)
    text = re.sub(r"<script.*?</script>|<[^>]*>", " ", fragment, flags=re.DOTALL)
    text = " ".join([html.unescape(text), *chart_texts])
    definitions = []
    while terms := glossary.find_terms(text, defined_terms):  # a definition may use other terms
        defined_terms.update(terms)
        definitions += terms
        text = " ".join(term.definition for term in terms)
    return fragment + glossary.render_definitions(sorted(definitions, key=glossary.TERMS.index))


def _get_heading(notebook: Any) -> str:
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "markdown"]
    return sources[0].partition("\n")[0].lstrip("# ") if sources else "Notebook"


def _render_cell(cell: Any) -> list[str]:
    """Render the prose of a cell, or each of its outputs."""
    if cell.cell_type == "markdown":
        return [_MARKDOWN.render(cell.source)]
    outputs = [output["data"] for output in cell.get("outputs", []) if "data" in output]
    return [f'<div class="output">{_render_output(data)}</div>' for data in outputs]


def _render_output(data: dict[str, Any]) -> str:
    if PLOTLY_MIME_TYPE in data:
        options = {"include_plotlyjs": False, "full_html": False, "validate": False}
        return plotly.io.to_html(data[PLOTLY_MIME_TYPE], config={"displaylogo": False}, **options)
    if "text/html" in data:
        return data["text/html"]
    if "text/markdown" in data:
        return _MARKDOWN.render(data["text/markdown"])
    if "image/svg+xml" in data:
        uri = markup.encode_data_uri(data["image/svg+xml"].encode(), "svg+xml")
        return f'<img src="{uri}" alt="A figure">'
    for mime_type in "image/png", "image/jpeg":
        if mime_type in data:
            return f'<img src="data:{mime_type};base64,{data[mime_type]}" alt="A figure">'
    return f"<pre>{html.escape(data.get('text/plain', ''))}</pre>"
