"""Drawing of a plotly figure with matplotlib, so that a file shows what the screen shows.

The workbench's charts and diagrams are covered: scatter, grouped bar and heatmap traces, subplots,
annotations, images, lines and rectangles.
"""

import base64
import io
from collections import defaultdict
from typing import Any

import numpy as np
import plotly.graph_objects as go
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, MaxNLocator
from matplotlib.transforms import Bbox, blended_transform_factory
from PIL import Image

from workbench.common.errors import WorkbenchError
from workbench.views import colors
from workbench.views.export.fonts import suppress_font_warnings
from workbench.views.export.plotly_traces import (
    LINE_STYLES,
    Spec,
    convert_color,
    convert_text,
    draw_bars,
    draw_heatmap,
    draw_scatter,
)
from workbench.views.export.text_tables import measure_text, wrap_text

# In points.
DEFAULT_WIDTH = 640
DEFAULT_HEIGHT = 360
MARGIN = 6
FONT_SIZE = 10
TITLE_SIZE = 11
LINE_HEIGHT = 17  # of the title and the legend
LEGEND_HANDLE_WIDTH = 48  # with its spacing
MIN_CATEGORY_WIDTH = 12
AXIS_HEADROOM = 1.05  # the ratio of an axis from 0 to its largest value
TRACE_TYPES = ("scatter", "bar", "heatmap")


class PlotlyPainter:
    """Draws one plotly figure, whose size in points is `width` by `height`.

    A figure that stretches to the page's width may state its exported width as
    `layout.meta["export_width"]`.
    """

    def __init__(self, figure: go.Figure) -> None:
        self.traces: list[Spec] = [trace.to_plotly_json() for trace in figure.data]
        self.layout: Spec = figure.layout.to_plotly_json()
        for trace in self.traces:
            if trace["type"] not in TRACE_TYPES:
                raise WorkbenchError(
                    f"A plotly trace of type {trace['type']!r} cannot be saved. The supported "
                    f"types are {', '.join(TRACE_TYPES)}."
                )
        self.categories = self._collect_categories()
        meta = self.layout.get("meta")
        export_width = meta.get("export_width") if isinstance(meta, dict) else None
        category_width = MIN_CATEGORY_WIDTH * len(self.categories.get("x", ()))
        self.width = self.layout.get("width") or export_width or max(DEFAULT_WIDTH, category_width)
        self.height = self.layout.get("height") or DEFAULT_HEIGHT
        self.subplots: dict[tuple[str, str], Axes] = {}  # by the names of the x and y axes
        self.plot_area = Bbox.unit()  # as fractions of the matplotlib figure

    def _get_axis(self, name: str) -> Spec:
        """Return the layout of an axis, such as "xaxis2" for the name "x2"."""
        return self.layout.get(f"{name[0]}axis{name[1:]}", {})

    def _collect_categories(self) -> dict[str, dict[str, int]]:
        """Return the index of each category, for every axis that has categories."""
        categories: dict[str, dict[str, int]] = defaultdict(dict)
        for trace in self.traces:
            for letter in "xy":
                name, values = trace.get(f"{letter}axis", letter), trace.get(letter, ())
                is_categorical = self._get_axis(name).get("type") == "category"
                if is_categorical or any(isinstance(value, str) for value in values[:1]):
                    for value in values:
                        categories[name].setdefault(str(value), len(categories[name]))
        return dict(categories)

    def _get_coordinates(self, trace: Spec, letter: str) -> Any:
        if letter not in trace:
            return np.arange(len(trace.get("y" if letter == "x" else "x", ())), dtype=float)
        indices = self.categories.get(trace.get(f"{letter}axis", letter))
        values = trace[letter]
        return np.array([indices[str(value)] for value in values] if indices else values, float)

    def draw(self, figure: Figure, rectangle: tuple[float, float, float, float]) -> None:
        """Draw into `rectangle`: left, bottom, width and height, as fractions of `figure`."""
        frame = figure.add_axes(rectangle)  # holds the title and the legend; its unit is a point
        frame.set(xlim=(0, self.width), ylim=(self.height, 0))
        frame.set_axis_off()
        axis_names = [(trace.get("xaxis", "x"), trace.get("yaxis", "y")) for trace in self.traces]
        for names in dict.fromkeys(axis_names or [("x", "y")]):
            self.subplots[names] = figure.add_axes(rectangle)
        header_height = self._draw_header(frame, self._draw_traces(axis_names))
        left, bottom, width, height = rectangle
        height *= 1 - header_height / self.height
        self.plot_area = Bbox.from_bounds(left, bottom, width, height)
        self._position_subplots(self.plot_area)
        for image in self.layout.get("images", ()):
            self._draw_image(image)
        for names, axes in self.subplots.items():
            self._configure_axes(axes, *names)
        for shape in self.layout.get("shapes", ()):
            self._draw_shape(shape)
        for annotation in self.layout.get("annotations", ()):
            self._draw_annotation(annotation)

    def _draw_traces(self, axis_names: list[tuple[str, str]]) -> list[tuple[Any, str]]:
        """Draw each trace, and return the handle and the text of each legend entry."""
        legend_entries = []
        bar_indices = defaultdict(list)
        for index, (trace, names) in enumerate(zip(self.traces, axis_names, strict=True)):
            if trace["type"] == "bar":
                bar_indices[names].append(index)
        for index, (trace, names) in enumerate(zip(self.traces, axis_names, strict=True)):
            axes = self.subplots[names]
            if trace["type"] == "heatmap":
                draw_heatmap(axes, trace)
                continue
            x, y = (self._get_coordinates(trace, letter) for letter in "xy")
            color = colors.PALETTE[index % len(colors.PALETTE)]
            handle: Any
            if trace["type"] == "bar":
                group = bar_indices[names]
                handle = draw_bars(axes, trace, x, y, color, group.index(index), len(group))
            else:
                handle = draw_scatter(axes, trace, x, y, color)
            if trace.get("name") and trace.get("showlegend", True):
                legend_entries.append((handle, convert_text(trace["name"])))
        return legend_entries if self.layout.get("showlegend", len(self.traces) > 1) else []

    def _draw_header(self, frame: Axes, legend_entries: list[tuple[Any, str]]) -> float:
        """Draw the title and the legend, and return their height."""
        title = convert_text(self.layout.get("title", {}).get("text", ""))
        title_lines = wrap_text(title, self.width - 2 * MARGIN, TITLE_SIZE, is_bold=True)
        for index, line in enumerate(title_lines, start=1):
            frame.text(
                MARGIN, LINE_HEIGHT * index, line, size=TITLE_SIZE, weight="bold", color=colors.DARK
            )
        height = LINE_HEIGHT * len(title_lines) + (MARGIN if title_lines else 0)
        if not legend_entries:
            return height
        handles, texts = zip(*legend_entries, strict=True)
        entry_width = max(measure_text(text, FONT_SIZE) for text in texts) + LEGEND_HANDLE_WIDTH
        column_count = max(1, int(self.width // entry_width))
        frame.legend(
            handles,
            texts,
            ncols=column_count,
            loc="upper left",
            bbox_to_anchor=(0, height),
            bbox_transform=frame.transData,
            borderaxespad=0.2,
            fontsize=FONT_SIZE,
        )
        return height + LINE_HEIGHT * -(-len(texts) // column_count) + MARGIN

    def _position_subplots(self, area: Bbox) -> None:
        for names, axes in self.subplots.items():
            (left, right), (bottom, top) = (self._get_axis(n).get("domain", (0, 1)) for n in names)
            corners = area.p0 + np.array([[left, bottom], [right, top]]) * area.size
            axes.set_position(Bbox(corners))

    @suppress_font_warnings()
    def fit_margins(self, figure: Figure) -> None:
        """Shrink the subplots until their ticks and labels are inside the panel."""
        visible_axes = [axes for axes in self.subplots.values() if axes.axison]
        if not visible_axes:
            return
        margin = np.divide(MARGIN / 72, figure.get_size_inches())
        minimum, maximum = self.plot_area.p0 + margin, self.plot_area.p1 - margin
        area = self.plot_area
        for _ in range(2):  # the overhang of a slanted label depends on the subplot's size
            boxes: list[Any] = [axes.get_tightbbox() for axes in visible_axes]
            extent = Bbox.union(boxes).transformed(figure.transFigure.inverted())
            corners = np.array([area.p0 + minimum - extent.p0, area.p1 + maximum - extent.p1])
            if (corners[1] - corners[0] < np.multiply(0.1, self.plot_area.size)).any():
                return  # the labels are larger than the panel
            area = Bbox(corners)
            self._position_subplots(area)

    def _configure_axes(self, axes: Axes, x_name: str, y_name: str) -> None:
        for name, axis in (x_name, axes.xaxis), (y_name, axes.yaxis):
            spec, letter = self._get_axis(name), name[0]
            is_logarithmic = spec.get("type") == "log"
            if is_logarithmic:
                axes.set(**{f"{letter}scale": "log"})
                # The default formatter writes TeX.
                axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
                axis.set_minor_formatter(FuncFormatter(lambda *_: ""))
            if name in self.categories:
                limits = np.array([-0.5, len(self.categories[name]) - 0.5])
            elif "range" in spec:
                limits = np.array(spec["range"], float)
                limits = 10**limits if is_logarithmic else limits
            else:
                limits = np.array(getattr(axes, f"get_{letter}lim")())
                if spec.get("rangemode") == "tozero":
                    lowest, highest = axis.get_data_interval()
                    limits = np.array([min(0, lowest), max(limits[1], AXIS_HEADROOM * highest)])
            if spec.get("visible", True):
                self._configure_ticks(axis, name)
            else:
                axis.set_visible(False)
            is_reversed = spec.get("autorange") == "reversed"
            axes.set(**{f"{letter}lim": limits[::-1] if is_reversed else limits})
        if "scaleanchor" in self._get_axis(y_name):
            axes.set_aspect("equal", anchor="N")
        if not axes.xaxis.get_visible() and not axes.yaxis.get_visible():
            axes.set_axis_off()
        first_sharing_axes = next(a for (_, name), a in self.subplots.items() if name == y_name)
        if axes is not first_sharing_axes:
            axes.tick_params(labelleft=False, left=False)
            axes.set_ylabel("")
        axes.set_axisbelow(True)

    def _configure_ticks(self, axis: Any, name: str) -> None:
        spec = self._get_axis(name)
        axis.set_label_text(convert_text(spec.get("title", {}).get("text", "")), size=FONT_SIZE)
        size = spec.get("tickfont", {}).get("size", FONT_SIZE + 2) - 2
        axis.set_tick_params(labelsize=size)
        if name in self.categories:
            style: dict[str, Any] = {}
            if angle := spec.get("tickangle"):
                style = {"rotation": abs(angle), "ha": "right", "rotation_mode": "anchor"}
            texts = list(map(convert_text, self.categories[name]))
            axis.set_ticks(range(len(texts)), texts, **style)
            return
        if "tickvals" in spec:
            axis.set_ticks(
                spec["tickvals"], list(map(convert_text, spec.get("ticktext", ()))) or None
            )
        elif "nticks" in spec:
            axis.set_major_locator(MaxNLocator(spec["nticks"] - 1))
        axis.grid(spec.get("showgrid", True), color="0.9", linewidth=0.6)

    def _resolve_references(self, item: Spec) -> tuple[Axes, Any]:
        """Return the subplot of an annotation, image or shape, and its coordinate transform."""
        references = [item.get(f"{letter}ref", letter) for letter in "xy"]
        first_axes = next(iter(self.subplots.values()))
        x_name, y_name = (reference.removesuffix(" domain") for reference in references)
        axes = self.subplots.get((x_name, y_name), first_axes)
        transforms = [
            axes.transAxes if reference.endswith(("paper", "domain")) else axes.transData
            for reference in references
        ]
        return axes, blended_transform_factory(*transforms)

    def _draw_image(self, image: Spec) -> None:
        axes, _ = self._resolve_references(image)
        content = base64.b64decode(image["source"].partition(",")[2])
        left, top = image["x"], image["y"]
        extent = left, left + image["sizex"], top + image["sizey"], top
        pixels = Image.open(io.BytesIO(content))
        axes.imshow(pixels, extent=extent, aspect="auto", interpolation="none")

    def _draw_shape(self, shape: Spec) -> None:
        axes, transform = self._resolve_references(shape)
        line = shape.get("line", {})
        color = convert_color(line.get("color", colors.GRAY))
        style: dict[str, Any] = {
            "linewidth": line.get("width", 1),
            "linestyle": LINE_STYLES.get(line.get("dash", "solid"), "--"),
            "transform": transform,
        }
        x0, y0, x1, y1 = (shape[key] for key in ("x0", "y0", "x1", "y1"))
        if shape.get("type") == "line":
            axes.plot([x0, x1], [y0, y1], color=color, scalex=False, scaley=False, **style)
        else:
            fill = convert_color(shape.get("fillcolor", colors.TRANSPARENT))
            axes.add_patch(Rectangle((x0, y0), x1 - x0, y1 - y0, fc=fill, ec=color, **style))

    def _draw_annotation(self, annotation: Spec) -> None:
        axes, transform = self._resolve_references(annotation)
        x, text = annotation["x"], annotation["text"]
        if annotation.get("xref") == "paper":  # a fraction of the width of all subplots
            domains = {
                subplot: self._get_axis(x_name).get("domain", (0, 1))
                for (x_name, _), subplot in self.subplots.items()
            }
            axes = min(domains, key=lambda subplot: abs(sum(domains[subplot]) / 2 - x))
            left, right = domains[axes]
            x, transform = (x - left) / (right - left), axes.transAxes
        font = annotation.get("font", {})
        box_style = None
        if "bgcolor" in annotation:
            box_style = {
                "boxstyle": "square,pad=0.25",
                "fc": convert_color(annotation["bgcolor"]),
                "ec": convert_color(annotation.get("bordercolor", colors.TRANSPARENT)),
            }
        anchors = {key: annotation.get(key) for key in ("xanchor", "yanchor")}
        axes.text(
            x,
            annotation["y"],
            convert_text(text),
            color=convert_color(font.get("color", colors.DARK)),
            size=font.get("size", 12) - 1,  # matplotlib's font is wider than a browser's
            weight="bold" if font.get("weight") == 700 or text.startswith("<b>") else "normal",
            ha=anchors["xanchor"] if anchors["xanchor"] in ("left", "right") else "center",
            va=anchors["yanchor"] if anchors["yanchor"] in ("top", "bottom") else "center",
            bbox=box_style,
            transform=transform,
        )
