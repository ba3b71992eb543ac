"""The plotly template of every figure, and helpers that build figures from dictionaries."""

import html
from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go

from workbench.views import colors
from workbench.views.export.base import Exportable
from workbench.views.export.panels import Panel
from workbench.views.markup import FONT_FAMILY

PlotlySpec = dict[str, Any]  # a part of a plotly figure, as nested dictionaries

_AXIS = {
    "gridcolor": colors.GRID,
    "zerolinecolor": colors.GRID,
    "automargin": True,
    "ticks": "",
    "ticklabelstandoff": 4,
    "title": {"standoff": 8, "font": {"size": 12}},
}
_TEMPLATE = {
    "layout": {
        "colorway": colors.PALETTE,
        "font": {"family": FONT_FAMILY, "size": 12, "color": colors.TEXT},
        "paper_bgcolor": colors.TRANSPARENT,
        "plot_bgcolor": colors.TRANSPARENT,
        "title": {
            "x": 0.005,
            "y": 1,
            "yanchor": "top",
            "pad": {"t": 10},
            "font": {"size": 13, "weight": 700},
        },
        "legend": {
            "orientation": "h",
            "x": 0,
            "y": 1,
            "yanchor": "bottom",
            "bgcolor": colors.TRANSPARENT,
        },
        "margin": {"l": 50, "r": 15, "t": 60, "b": 45},
        "hoverlabel": {
            "bgcolor": colors.DARK,
            "bordercolor": colors.GRAY,
            "font": {"color": colors.WHITE},
        },
        "modebar": {
            "bgcolor": colors.TRANSPARENT,
            "color": colors.GRAY,
            "activecolor": colors.SKY_BLUE,
        },
        "xaxis": _AXIS,
        "yaxis": _AXIS,
    }
}


class Figure(go.Figure, Exportable):
    """A plotly figure with `save(path)`, which writes SVG, PDF or PNG without a browser."""

    def build_panels(self) -> list[list[Panel]]:
        """Return this figure as the only panel."""
        return [[self]]


def style(figure: go.Figure, **layout: Any) -> go.Figure:
    """Apply the workbench's template to a plotly figure, in place.

    Args:
        figure: Any plotly figure.
        **layout: Passed to `figure.update_layout`.

    Returns:
        `figure`.
    """
    figure.layout.template = _TEMPLATE
    return figure.update_layout(**layout)


def build_figure(
    traces: Sequence[PlotlySpec], title: str = "", height: int = 360, **layout: Any
) -> Figure:
    """Build a figure with the workbench's template and a `height` in pixels.

    Plotly's validation is skipped, because it is too slow for a slider. The tests run it.
    """
    layout |= {"template": _TEMPLATE, "title": {"text": title}, "height": height}
    figure = Figure({"data": list(traces), "layout": layout}, _validate=False)
    for part in figure, figure.layout, *figure.data:
        part._validate = True  # later updates, such as xaxis_title=, need validation to work
    return figure


def escape_plotly_text(text: object) -> str:
    """Escape `text` so that plotly interprets neither HTML nor TeX in it."""
    return html.escape(str(text), quote=False).replace("$", "&#36;")


def build_axis(title: str = "", **options: Any) -> PlotlySpec:
    """Build the layout of an axis from its title and plotly's axis options."""
    return {"title": {"text": title}} | options


def build_category_axis(category_count: int, title: str = "") -> PlotlySpec:
    """Build an axis that labels every category, including names that look like numbers."""
    is_dense = category_count > 30
    return build_axis(
        title,
        type="category",
        showgrid=False,
        dtick=1,
        tickangle=-60 if is_dense else -35,
        tickfont={"size": 10 if is_dense else 12},
    )


def build_notice(text: str) -> PlotlySpec:
    """Build a centered annotation, for a figure without data."""
    position = {"xref": "x domain", "yref": "y domain", "x": 0.5, "y": 0.5}
    return {"text": text, "showarrow": False, "font": {"size": 13}} | position
