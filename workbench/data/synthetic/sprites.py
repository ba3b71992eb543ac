"""The sprites of the `demo` dataset, and their rendering."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from workbench.common.fingerprints import compute_fingerprint

IMAGE_WIDTH = 480
IMAGE_HEIGHT = 360
HORIZON = 150  # the y coordinate where the ground begins
SUPERSAMPLING_FACTOR = 2  # Pillow does not antialias, so images are drawn larger and reduced
SKIN = "#e9b98f"
DARK = "#30343b"
WOOD = "#8a5a33"
PALE = "#dff0f7"


class Sprite(NamedTuple):
    """A vector drawing of one object. Its `repr` is part of each image's signature.

    Attributes:
        label: The object class.
        size: The width and height in pixels, at scale 1.
        colours: The choices of main color, separated by spaces.
        shapes: "kind color x y x y ...", separated by semicolons. Coordinates are percentages of
            the box, and the color "*" is the main color.
    """

    label: str
    size: tuple[float, float]
    colours: str
    shapes: str


def _build_person(size: tuple[float, float], shapes: str) -> Sprite:
    return Sprite("person", size, "#d1495b #3d6fb6 #7b52ab #e08e0b", shapes)


# fmt: off
SPRITES = {
    "standing": _build_person((40, 112), f"rect {DARK} 24 58 46 100; rect {DARK} 54 58 76 100;"
                    f"rect {SKIN} 0 26 100 34; rect * 20 22 80 60; oval {SKIN} 20 0 80 23"),
    "sitting": _build_person((50, 84), f"rect {DARK} 10 60 95 76; rect {DARK} 72 60 100 100;"
                    f"rect * 0 29 52 66; rect {SKIN} 30 38 90 47; oval {SKIN} 2 0 52 30"),
    "lying": _build_person((104, 30), f"rect {DARK} 58 35 100 90; rect * 22 15 60 100;"
                    f"oval {SKIN} 0 0 24 90"),
    "horse": Sprite("horse", (126, 100), "#8d5524 #b9803f #5c4033", "rect * 10 55 18 100;"
                    "rect * 23 55 31 100; rect * 54 55 62 100; rect * 66 55 74 100;"
                    f"poly {DARK} 10 34 0 70 7 70; oval * 6 28 78 68;"
                    "poly * 58 40 76 0 88 3 100 24 94 30 84 22 76 55"),
    "bike": Sprite("bike", (92, 56), "#0f8b8d #c1292e", f"ring {DARK} 0 34 40 100;"
                   f"ring {DARK} 60 34 100 100; line * 20 67 36 18 72 18 48 67 20 67;"
                   f"line * 80 67 68 0; rect {DARK} 26 4 46 14"),
    "dog": Sprite("dog", (60, 44), "#e3c07b #f0ead6", "rect * 14 55 25 100; rect * 56 55 67 100;"
                  f"poly * 0 10 20 40 10 52; oval * 8 30 76 72; oval * 60 0 100 46;"
                  f"oval {DARK} 60 0 73 36"),
    "cat": Sprite("cat", (32, 40), "#6c757d #f08a24", "oval * 0 42 84 100; oval * 28 12 100 58;"
                  "poly * 32 26 36 0 60 16; poly * 70 16 94 0 98 28"),
    "car": Sprite("car", (150, 62), "#e63946 #f4d35e #457b9d", "poly * 16 42 30 0 68 0 84 42;"
                  f"poly {PALE} 24 40 33 10 65 10 76 40; rect * 0 40 100 82;"
                  f"oval {DARK} 12 58 30 100; oval {DARK} 68 58 86 100"),
    "tree": Sprite("tree", (96, 160), "#2d6a4f #40793a", f"rect {WOOD} 41 50 59 100;"
                   "oval * 0 22 100 66; oval * 16 0 84 44"),
    "house": Sprite("house", (140, 140), "#f2e8cf #e9c6af", "rect * 8 38 92 100;"
                    f"poly #9c3d33 0 40 50 0 100 40; rect {WOOD} 20 62 40 100;"
                    "rect #86bbd8 56 54 80 76"),
    "table": Sprite("table", (100, 56), "#c08552 #dab785", "rect * 0 0 100 20;"
                    "rect * 8 20 18 100; rect * 82 20 92 100"),
    "bench": Sprite("bench", (116, 58), "#5f0f40 #1d3557", f"rect {DARK} 8 0 14 100;"
                    f"rect {DARK} 86 0 92 100; rect * 0 4 100 32; rect * 0 46 100 64"),
    "cup": Sprite("cup", (24, 24), "#ffffff #ff8fab",
                  "oval * 50 20 100 70; poly * 0 0 76 0 66 100 10 100"),
    "hat": Sprite("hat", (38, 22), "#ffd60a #14213d", "rect * 24 0 76 76; rect * 0 68 100 100"),
    "umbrella": Sprite("umbrella", (68, 62), "#b5179e #00a6a6", f"rect {DARK} 47 30 53 100;"
                       "poly * 0 44 12 16 34 2 66 2 88 16 100 44"),
    "kite": Sprite("kite", (38, 50), "#ff5400 #9d4edd", "poly * 50 0 100 36 50 100 0 36"),
    "bird": Sprite("bird", (38, 26), "#22223b #1565c0", "oval * 10 44 86 100; oval * 68 28 100 72;"
                   "poly * 30 60 36 0 66 56; poly * 0 40 26 62 16 86"),
}
# fmt: on


class Figure(NamedTuple):
    """One instance of a sprite in an image. Its `repr` is part of the image's signature.

    Attributes:
        sprite: A key of `SPRITES`.
        box: x1, y1, x2, y2 in pixels.
        colour: The main color.
        faces_left: Whether the sprite is flipped horizontally.
    """

    sprite: str
    box: tuple[float, ...]
    colour: str
    faces_left: bool


@dataclass(frozen=True)
class SyntheticImage:
    """A `LazyImage` that renders its `figures`, from back to front, when it is opened."""

    figures: tuple[Figure, ...]

    def open(self) -> Image.Image:
        """Render the RGB image."""
        size = (IMAGE_WIDTH * SUPERSAMPLING_FACTOR, IMAGE_HEIGHT * SUPERSAMPLING_FACTOR)
        image = Image.new("RGB", size, "#cfe8f5")
        draw = ImageDraw.Draw(image)
        draw.rectangle((0, HORIZON * SUPERSAMPLING_FACTOR, *size), "#a9cf8f")
        for figure in self.figures:
            _draw_figure(draw, figure)
        return image.reduce(SUPERSAMPLING_FACTOR)

    def compute_signature(self) -> str:
        """Return a hash of the figures and their sprites."""
        sprites = [SPRITES[figure.sprite] for figure in self.figures]
        return compute_fingerprint(self.figures, sprites)


def _draw_figure(draw: ImageDraw.ImageDraw, figure: Figure) -> None:
    top_left, bottom_right = np.reshape(figure.box, (2, 2)) * SUPERSAMPLING_FACTOR
    for shape in SPRITES[figure.sprite].shapes.split(";"):
        kind, color, *coordinates = shape.split()
        if color == "*":
            color = figure.colour
        points = np.array(coordinates, float).reshape(-1, 2) / 100
        if figure.faces_left:
            points[:, 0] = 1 - points[:, 0]
        points = top_left + points * (bottom_right - top_left)
        vertices = points.ravel().tolist()
        bounds = np.sort(points, axis=0).ravel().tolist()
        match kind:
            case "rect":
                draw.rectangle(bounds, color)
            case "oval":
                draw.ellipse(bounds, color)
            case "ring":
                draw.ellipse(bounds, outline=color, width=8)
            case "poly":
                draw.polygon(vertices, color)
            case "line":
                draw.line(vertices, color, width=8)
