"""Boxes and their labels, drawn over an image or a blank background."""

import io
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from workbench.common.ragged import Array
from workbench.data.graphs import SceneGraphs, open_image
from workbench.views import colors
from workbench.views.drawing.edges import Pair
from workbench.views.drawing.graph import GraphDiagram, get_highlight_colors
from workbench.views.drawing.layout import MAX_RING_NODES
from workbench.views.drawing.routing import position_box_labels
from workbench.views.drawing.shapes import Drawing, Label, Stroke
from workbench.views.theme import Figure

OVERLAY_WIDTH = 370  # in screen pixels
OVERLAY_MAX_HEIGHT = 330
BLANK_COLOR = "#E4E8ED"


@dataclass(frozen=True)
class ImageBackground:
    """A downscaled image to draw on.

    Attributes:
        size: The width and height in the coordinate system of the boxes.
        jpeg: The encoded pixels, which are a fifteenth of the size of a plotly image trace.
        has_image: False if there is no image file, and `jpeg` is blank.
    """

    size: tuple[float, float]
    jpeg: bytes
    has_image: bool

    @classmethod
    def from_image(cls, image: SceneGraphs, max_side: int = 800) -> "ImageBackground":
        """Load one image, with at most `max_side` pixels on its longer side."""
        has_image = bool(image.has_image[0])
        if has_image:
            original, size = open_image(image, 0)
            thumbnail = original.copy()
        else:
            thumbnail = Image.new("RGB", (8, 8), BLANK_COLOR)
            sizes = image.sizes if image.sizes.all() else image.box_extents * 1.02
            size = tuple(sizes[0].tolist())
        thumbnail.thumbnail((max_side, max_side))
        buffer = io.BytesIO()
        thumbnail.save(buffer, "JPEG", quality=85)
        return cls(size, buffer.getvalue(), has_image)

    def create_drawing(self, max_size: tuple[float, float]) -> Drawing:
        """Create an empty drawing on this image, scaled to fit `max_size` in screen pixels."""
        width, height = self.size
        scale = min(max_size[0] / width, max_size[1] / height)
        return Drawing(width, height, scale=scale, background_jpeg=self.jpeg)

    def build_figure(self, drawing: Drawing, **layout: Any) -> Figure:
        """Show a drawing in box coordinates over this image, at the image's aspect ratio."""
        return replace(drawing, background_jpeg=self.jpeg).build_figure(**layout)


def get_box_outline(box: Array) -> Array:
    """Return the (5, 2) closed polygon of a box x1, y1, x2, y2."""
    x1, y1, x2, y2 = box.tolist()
    return np.array([[x1, y1], [x2, y1], [x2, y2], [x1, y2], [x1, y1]], float)


def build_overlay_drawing(
    background: ImageBackground,
    graph: GraphDiagram,
    selected_pair: Pair | None = None,
    movable_box: int | None = None,
    removed_boxes: Collection[int] = (),
    max_size: tuple[float, float] = (OVERLAY_WIDTH, OVERLAY_MAX_HEIGHT),
    box_colors: Sequence[str] = (),
) -> Drawing:
    """Draw the boxes that the diagram of `graph` shows, with their names.

    Args:
        background: The image.
        graph: The scene graph whose boxes are drawn.
        selected_pair: The two boxes to highlight.
        movable_box: A box to draw even if the diagram omits it.
        removed_boxes: The boxes to omit.
        max_size: The maximum width and height, in screen pixels.
        box_colors: Light colors that highlight the first boxes.
    """
    drawing = background.create_drawing(max_size)
    boxes = graph.objects.boxes
    highlights = dict(enumerate(box_colors[: len(boxes)])) | get_highlight_colors(selected_pair)
    box_indices = list(highlights)  # by decreasing priority
    if movable_box is not None:
        box_indices.append(movable_box)
    box_indices += (
        range(len(boxes)) if len(boxes) <= MAX_RING_NODES else sorted(graph.connected_boxes)
    )
    names = {box: graph.box_names[box] for box in box_indices if box not in removed_boxes}

    default_lines: list[tuple[str, float]] = [(colors.add_opacity(colors.DARK, 0.45), 2)]
    if background.has_image:  # a light line over a dark one is visible on any image
        default_lines.append((colors.add_opacity(colors.WHITE, 0.9), 1))
    for box in reversed(names):
        lines = default_lines
        if box in highlights:
            line_width = 1.5 if box_colors else 3
            lines = [(colors.DARK, 1.5 * line_width), (highlights[box], line_width)]
        outline = get_box_outline(boxes[box])
        for color, width in lines:
            drawing.strokes.append(Stroke(outline, color, width, has_arrowhead=False))

    scale = drawing.scale
    labels = position_box_labels(names, boxes * scale, np.array(background.size) * scale)
    for box, (text, position) in labels.items():
        fill = highlights.get(box, colors.add_opacity(colors.DARK, 0.75))
        text_color = colors.DARK if box in highlights else colors.WHITE
        drawing.labels.append(
            Label(position / scale, text, fill, text_color, size=10, key=str(box), hover=names[box])
        )
    return drawing


def build_overlay_figure(
    background: ImageBackground,
    graph: GraphDiagram,
    selected_pair: Pair | None = None,
    movable_box: int | None = None,
    removed_boxes: Collection[int] = (),
) -> Figure:
    """Show `build_overlay_drawing` as a figure. In a widget, `movable_box` can be dragged."""
    drawing = build_overlay_drawing(background, graph, selected_pair, movable_box, removed_boxes)
    shapes = []
    if movable_box is not None:
        x0, y0, x1, y1 = graph.objects.boxes[movable_box].tolist()
        line = {"color": colors.VERMILION, "width": 3, "dash": "dot"}
        fill = colors.add_opacity(colors.VERMILION, 0.15)
        rectangle = {"type": "rect", "name": "movable", "line": line, "fillcolor": fill}
        shapes.append(rectangle | {"x0": x0, "y0": y0, "x1": x1, "y1": y1})
    return background.build_figure(drawing, shapes=shapes)
