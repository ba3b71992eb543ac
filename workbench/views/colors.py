"""The colors of every view: the Okabe-Ito color-blind-safe palette, for light and dark pages."""

BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
PURPLE = "#CC79A7"
SKY_BLUE = "#56B4E9"
VERMILION = "#D55E00"
YELLOW = "#F0E442"
GRAY = "#8C939D"
PALETTE = (BLUE, ORANGE, GREEN, PURPLE, SKY_BLUE, VERMILION, GRAY, YELLOW)

TEXT = "#767B83"  # legible on both white and JupyterLab's dark background
GRID = "rgba(128,128,128,0.2)"
TRANSPARENT = "rgba(0,0,0,0)"
HIGHLIGHT_COLORS = YELLOW, SKY_BLUE  # the selected subject and object

# Text and fills of labels that have their own background.
DARK = "#1F2933"
WHITE = "#FFFFFF"
LIGHT_GREEN = "#B8E8D6"
LIGHT_BLUE = "#CDE7F7"
LIGHT_GRAY = "#ECEEF1"
BOX_COLORS = YELLOW, SKY_BLUE, ORANGE, LIGHT_GREEN, PURPLE, WHITE  # each legible below DARK text

# One hue of increasing opacity, so that higher values have more contrast on any background.
HEATMAP_SCALE = [
    [0, "rgba(128,128,128,0.07)"],
    [1e-6, "rgba(26,133,204,0.15)"],
    [1, "rgb(26,133,204)"],
]


def add_opacity(color: str, opacity: float) -> str:
    """Convert a "#RRGGBB" color to a CSS rgba() color with `opacity` from 0 to 1."""
    red, green, blue = bytes.fromhex(color[1:])
    return f"rgba({red},{green},{blue},{opacity})"
