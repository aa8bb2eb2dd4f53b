"""A colour-blind-safe palette: Okabe and Ito's colours, followed by some of Paul Tol's."""

import math
from collections.abc import Sequence

import numpy as np

from assets_pkg._utils.arrays import Array

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#332288", "#999933", "#882255", "#000000")
BLUE, ORANGE, GREEN = COLOURS[:3]
GREY = "#b4bac2"
WHITE = "#ffffff"
TEXT_COLOUR = "#1c2430"
MUTED_COLOUR = "#66707d"

# The range of each channel of a generated colour. It excludes colours that are too pale or too dark to tell apart.
CHANNEL_RANGE = (20, 225)
MIN_CHANNEL_LEVELS = 8
# The approximate sensitivity of the eye to squared differences in red, green and blue.
CHANNEL_WEIGHTS = np.array([3, 4, 2])


def assign_colours(categories: Sequence[str]) -> dict[str, str]:
    """Return a distinct colour for each category, in order. Only those in COLOURS are colour-blind-safe."""
    colours = [*COLOURS[: len(categories)], *_generate_colours(len(categories) - len(COLOURS))]
    return dict(zip(categories, colours, strict=True))


def _generate_colours(count: int) -> list[str]:
    """Return `count` colours by farthest-point sampling of an RGB grid, starting from the colours already in use."""
    if count <= 0:
        return []
    levels = np.linspace(*CHANNEL_RANGE, max(MIN_CHANNEL_LEVELS, math.ceil(math.cbrt(2 * count)))).astype(int)
    grid = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(-1, 3)

    def compute_distances(colour: str) -> Array:
        return np.asarray((grid - list(bytes.fromhex(colour[1:]))) ** 2 @ CHANNEL_WEIGHTS)

    distances = np.min([compute_distances(colour) for colour in (*COLOURS, GREY, WHITE)], axis=0)
    colours = []
    for _ in range(count):
        colours.append(f"#{bytes(grid[distances.argmax()].tolist()).hex()}")
        distances = np.minimum(distances, compute_distances(colours[-1]))
    return colours
