"""Drawing of plotly's scatter, bar and heatmap traces on matplotlib axes."""

import html
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_rgba
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

Spec = Mapping[str, Any]  # a part of a plotly figure

LINE_STYLES = {"solid": "-", "dash": "--", "dot": ":", "dashdot": "-."}
MARKERS = {
    "circle": "o",
    "square": "s",
    "diamond": "D",
    "triangle-up": "^",
    "triangle-down": "v",
    "x": "X",
    "star": "*",
    "cross": "P",
}
BAR_GROUP_WIDTH = 0.8  # as a fraction of the distance between two groups


def convert_text(text: object) -> str:
    """Convert plotly's pseudo-HTML to plain text."""
    return html.unescape(re.sub(r"<[^>]*>", "", str(text).replace("<br>", "\n")))


def convert_color(color: str) -> tuple[float, float, float, float]:
    """Convert a CSS color, including the rgb() and rgba() forms that matplotlib does not parse."""
    if not color.startswith("rgb"):
        return to_rgba(color)
    red, green, blue, *alpha = map(float, color[color.index("(") + 1 : -1].split(","))
    return red / 255, green / 255, blue / 255, alpha[0] if alpha else 1


def convert_colors(colors: str | Sequence[str]) -> list[tuple[float, float, float, float]]:
    """Convert one CSS color, or one for each point."""
    return [convert_color(color) for color in ([colors] if isinstance(colors, str) else colors)]


def draw_scatter(axes: Axes, trace: Spec, x: Any, y: Any, default_color: str) -> Line2D:
    """Draw a line, markers or both, and return the legend's handle."""
    line, marker = trace.get("line", {}), trace.get("marker", {})
    mode = trace.get("mode", "lines+markers")
    line_color = line.get("color", default_color)
    marker_colors = convert_colors(marker.get("color", line_color))
    line_style = LINE_STYLES.get(line.get("dash", "solid"), "--") if "lines" in mode else "none"
    style: dict[str, Any] = {
        "color": convert_color(line_color),
        "linewidth": line.get("width", 1.5),
        "linestyle": line_style,
    }
    if marker.get("symbol") == "arrow":
        # The line stops before the arrowhead, or it would cover the tip.
        axes.plot(x[:-1], y[:-1], **style)
        arrow = {"arrowstyle": "-|>", "color": style["color"], "shrinkA": 0, "shrinkB": 0}
        axes.annotate("", (x[-1], y[-1]), (x[-2], y[-2]), arrowprops=arrow, size=16)
        return Line2D([], [], **style)
    if "lines" in mode:
        axes.plot(x, y, **style)
    if "markers" in mode and len(x):
        symbol = MARKERS.get(marker.get("symbol", "circle"), "o")
        areas = np.square(marker.get("size", 5))
        axes.scatter(x, y, areas, marker=symbol, color=marker_colors, linewidths=0, zorder=2.5)
        style |= {"marker": symbol, "markerfacecolor": marker_colors[0], "markeredgewidth": 0}
    return Line2D([], [], **style)


def draw_bars(
    axes: Axes, trace: Spec, x: Any, y: Any, default_color: str, index: int, group_size: int
) -> Patch:
    """Draw the bars with `index` in each group of `group_size`, and return the legend's handle."""
    is_horizontal = trace.get("orientation") == "h"
    positions, lengths = (y, x) if is_horizontal else (x, y)
    spacings = np.diff(np.unique(positions))
    width = BAR_GROUP_WIDTH * (spacings.min() if len(spacings) else 1) / group_size
    centers = positions + (index - (group_size - 1) / 2) * width
    bar_colors = convert_colors(trace.get("marker", {}).get("color", default_color))
    if len(centers):
        (axes.barh if is_horizontal else axes.bar)(centers, lengths, width, color=bar_colors)
    return Patch(color=bar_colors[0] if bar_colors else default_color)


def draw_heatmap(axes: Axes, trace: Spec) -> None:
    """Draw a cell for each value, with a color bar to the right of `axes`."""
    values = np.asarray(trace["z"], float)
    if not values.size:
        return
    colormap: Any = "Blues"
    if not isinstance(stops := trace.get("colorscale", ""), str):
        # Composited on white, because overlapping translucent cells would show seams.
        rgba = np.array([convert_color(color) for _, color in stops])
        opaque_colors = 1 - rgba[:, 3:] * (1 - rgba[:, :3])
        positions = [position for position, _ in stops]
        colormap = LinearSegmentedColormap.from_list(
            "", list(zip(positions, opaque_colors, strict=True))
        )
    row_edges, column_edges = (np.arange(count + 1) - 0.5 for count in values.shape)
    limits: dict[str, Any] = {"vmin": trace.get("zmin"), "vmax": trace.get("zmax")}
    mesh = axes.pcolormesh(column_edges, row_edges, values, cmap=colormap, ec="w", lw=0.5, **limits)
    label = convert_text(trace.get("colorbar", {}).get("title", {}).get("text", ""))
    colorbar = axes.figure.colorbar(mesh, cax=axes.inset_axes((1.02, 0.4, 0.02, 0.6)), label=label)
    if colorbar.solids:
        colorbar.solids.set_rasterized(False)
