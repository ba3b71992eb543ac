"""`Drawing`: a diagram of plain shapes, and its conversion to a plotly figure."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import plotly.graph_objects as go

from workbench.common.ragged import Array
from workbench.views import theme
from workbench.views.export.base import Exportable
from workbench.views.export.panels import Panel
from workbench.views.markup import encode_data_uri
from workbench.views.theme import Figure, PlotlySpec, escape_plotly_text

MIN_HEIGHT = 40  # in screen pixels
COLUMN_GAP = 0.01  # as a fraction of the figure's width


@dataclass(frozen=True)
class Label:
    """Plain text, with a background if it has a `fill`. In a widget, a click sends its `key`."""

    position: Sequence[float] | Array
    text: str
    fill: str | None = None
    text_color: str | None = None  # None is the page's text color
    border: str | None = None
    size: int = 11
    is_bold: bool = False
    anchor: str = "center"
    key: str = ""
    hover: str = ""


@dataclass(frozen=True)
class Stroke:
    """A polyline through (points, 2) `points`. In a widget, a click sends its `key`."""

    points: Array
    color: str
    width: float = 1.5
    dash: str = "solid"
    has_arrowhead: bool = True
    key: str = ""
    hover: str = ""


@dataclass(frozen=True)
class Disc:
    """A filled circle, with a diameter of `size` screen pixels."""

    position: Sequence[float] | Array
    size: float
    fill: str


@dataclass
class Drawing(Exportable):
    """Shapes in a coordinate system of `width` by `height` units, with the origin at top left."""

    width: float
    height: float
    strokes: list[Stroke] = field(default_factory=list)
    discs: list[Disc] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    scale: float = 1  # screen pixels per unit
    background_jpeg: bytes | None = None  # an image that fills the coordinate system

    def build_panels(self) -> list[list[Panel]]:
        """Return the figure as the only panel."""
        return [[self.build_figure()]]

    def build_figure(self, **layout: Any) -> Figure:
        """Convert to a figure that stretches to the page's width. Text keeps its size.

        A drawing on an image keeps its aspect ratio.
        """
        axis: PlotlySpec = {"visible": False, "fixedrange": True}
        default_layout: PlotlySpec = {
            "height": max(round(self.height * self.scale), MIN_HEIGHT),
            "meta": {"export_width": self.width * self.scale},
            "xaxis": axis | {"range": [0, self.width]},
            "yaxis": axis | {"range": [self.height, 0]},
            "annotations": [_convert_label(label) for label in self.labels],
            "margin": dict.fromkeys("lrtb", 0),
            "showlegend": False,
            "hovermode": "closest",
            "dragmode": False,
        }
        if self.background_jpeg:
            default_layout["xaxis"]["constrain"] = "domain"
            default_layout["yaxis"] |= {
                "constrain": "domain",
                "constraintoward": "top",
                "scaleanchor": "x",
            }
            image = {
                "source": encode_data_uri(self.background_jpeg, "jpeg"),
                "x": 0,
                "y": 0,
                "sizex": self.width,
                "sizey": self.height,
                "xref": "x",
                "yref": "y",
                "layer": "below",
                "sizing": "stretch",
            }
            default_layout["images"] = [image]
        traces = [*map(_convert_stroke, self.strokes), _convert_discs(self.discs)]
        return theme.build_figure(traces, **default_layout | layout)


def _convert_stroke(stroke: Stroke) -> PlotlySpec:
    x, y = stroke.points.round(1).T.tolist()
    marker = {}
    if stroke.has_arrowhead:
        marker = {
            "symbol": "arrow",
            "angleref": "previous",
            "color": stroke.color,
            "opacity": 1,
            "size": [0] * (len(x) - 1) + [8 + stroke.width],
            "line": {"width": 0},
        }
    return {
        "type": "scatter",
        "mode": "lines+markers" if stroke.has_arrowhead else "lines",
        "x": x,
        "y": y,
        "line": {"color": stroke.color, "width": stroke.width, "dash": stroke.dash},
        "marker": marker,
        "meta": stroke.key,
        "hovertext": _escape_hover_text(stroke.hover),
        "hoverinfo": "text" if stroke.hover else "skip",
    }


def _convert_discs(discs: Sequence[Disc]) -> PlotlySpec:
    x, y = np.reshape([disc.position for disc in discs], (-1, 2)).T.tolist()
    marker = {"size": [disc.size for disc in discs], "color": [disc.fill for disc in discs]}
    return {
        "type": "scatter",
        "mode": "markers",
        "x": x,
        "y": y,
        "marker": marker | {"opacity": 1, "line": {"width": 0}},
        "hoverinfo": "skip",
    }


def _convert_label(label: Label) -> PlotlySpec:
    font: PlotlySpec = {"size": label.size, "weight": 700 if label.is_bold else 400}
    if label.text_color:
        font["color"] = label.text_color
    annotation = {
        "x": round(float(label.position[0]), 1),
        "y": round(float(label.position[1]), 1),
        "text": escape_plotly_text(label.text),
        "font": font,
        "xanchor": label.anchor,
        "showarrow": False,
    }
    optional_fields = {
        "bgcolor": label.fill,
        "bordercolor": label.border,
        "name": label.key,
        "captureevents": bool(label.key or label.hover),
        "hovertext": _escape_hover_text(label.hover),
    }
    return annotation | {name: value for name, value in optional_fields.items() if value}


def _escape_hover_text(text: str) -> str:
    return escape_plotly_text(text).replace("\n", "<br>")


def combine_figures(columns: Sequence[Sequence[go.Figure]], widths: Sequence[float]) -> Figure:
    """Combine the figures of drawings into one figure, for static output.

    Args:
        columns: The figures of each column, from top to bottom.
        widths: The relative width of each column.
    """
    height = max(sum(figure.layout.height for figure in column) for column in columns)
    boundaries = (np.cumsum([0, *widths]) / sum(widths)).tolist()
    traces: list[PlotlySpec] = []
    layout: PlotlySpec = {"annotations": [], "images": [], "shapes": []}
    subplot_number = 0
    export_width = 0.0  # at which no drawing is narrower than it was laid out
    for column_index, column in enumerate(columns):
        x_domain = [boundaries[column_index], boundaries[column_index + 1] - COLUMN_GAP]
        top = height
        for figure in column:
            subplot_number += 1
            suffix = subplot_number if subplot_number > 1 else ""
            x_name, y_name = f"x{suffix}", f"y{suffix}"
            spec = figure.to_dict()
            sublayout = spec["layout"]
            drawing_width = sublayout["meta"]["export_width"]
            export_width = max(export_width, drawing_width / (x_domain[1] - x_domain[0]))
            y_domain = [(top - sublayout["height"]) / height, top / height]
            top -= sublayout["height"]
            traces += [trace | {"xaxis": x_name, "yaxis": y_name} for trace in spec["data"]]
            references = {"xref": x_name, "yref": y_name}
            for kind in "annotations", "images", "shapes":
                layout[kind] += [item | references for item in sublayout.get(kind, [])]
            y_axis = sublayout["yaxis"] | {"domain": y_domain, "anchor": x_name}
            if "scaleanchor" in y_axis:
                y_axis["scaleanchor"] = x_name
            layout[f"xaxis{suffix}"] = sublayout["xaxis"] | {"domain": x_domain, "anchor": y_name}
            layout[f"yaxis{suffix}"] = y_axis
    layout["meta"] = {"export_width": export_width}
    margin = dict.fromkeys("lrtb", 0)
    return theme.build_figure(traces, height=height, margin=margin, showlegend=False, **layout)
