"""The style and layout that all charts share. Margins are fixed, since Matplotlib's layout engines triple the time."""

import io
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg.report.build_summary import BuildSummary
from assets_pkg.report.charts.fonts import DEFAULT_FONT_FAMILY, find_fallback_families
from assets_pkg.report.charts.labels import estimate_text_width
from assets_pkg.report.palette import MUTED_COLOUR, TEXT_COLOUR

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.transforms import Bbox

type ImageFormat = Literal["svg", "png", "pdf"]

PNG_DPI = 250
POINTS_PER_INCH = 72
# In points.
DEFAULT_FONT_SIZE = 8
SMALL_FONT_SIZE = 7
TITLE_FONT_SIZE = 9
LABEL_PADDING = 3
# The distance from the baseline of a text to its middle, in em.
BASELINE_OFFSET = 0.35
# In inches.
TITLE_HEIGHT = 0.3
NOTE_LINE_HEIGHT = 0.13
TEXT_INDENT = 0.08
# The least distance between labels of SMALL_FONT_SIZE.
LABEL_PITCH = 0.11
COLOURBAR_MARGIN = 0.8
# Up to this many adapters, a chart annotates each of them.
MAX_ANNOTATED_ADAPTERS = 12
# The number of leading components or eigenvalues in a scree plot.
SCREE_LENGTH = 20

STYLE: dict[Any, Any] = {
    "font.family": "sans-serif",
    "font.sans-serif": [DEFAULT_FONT_FAMILY, "Verdana", "Arial"],
    "font.size": DEFAULT_FONT_SIZE,
    "svg.fonttype": "none",
    "svg.hashsalt": "lora-atlas",
    "text.parse_math": False,  # adapter names may contain dollar signs
    "text.hinting": "none",
    "text.color": TEXT_COLOUR,
    "axes.edgecolor": MUTED_COLOUR,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titley": 1,  # placing the unused title automatically would measure every tick
    "xtick.major.size": 2.5,
    "ytick.major.size": 2.5,
    "legend.frameon": False,
    "legend.fontsize": SMALL_FONT_SIZE,
    "lines.linewidth": 1.3,
    "lines.markersize": 3.5,
}
# Without these entries, equal figures would be different files.
FILE_METADATA: dict[str, dict[str, None]] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


@contextmanager
def apply_style() -> Iterator[None]:
    """Put STYLE in effect for the block, and restore Matplotlib's rcParams afterwards."""
    from matplotlib import rc_context

    with rc_context(STYLE), warnings.catch_warnings():
        # A browser has its own fonts for SVG, and `find_fallback_families` warns for the other formats.
        warnings.filterwarnings("ignore", "Glyph")
        yield


def render_axes(axes: Axes, image_format: ImageFormat) -> bytes:
    """Return the image file of the figure of `axes`. A PDF has no title. Call it within `apply_style`."""
    from matplotlib import rcParams

    figure = axes.get_figure(root=True)
    assert figure is not None
    has_fallback_fonts = image_format != "svg" and _apply_fallback_fonts(figure)
    # Publishers ask for TrueType fonts, but only Type 3 can embed every kind of installed font.
    rcParams["pdf.fonttype"] = 3 if has_fallback_fonts else 42
    region = _remove_title(figure) if image_format == "pdf" else None
    buffer = io.BytesIO()
    metadata = FILE_METADATA.get(image_format)
    figure.savefig(buffer, format=image_format, dpi=PNG_DPI, metadata=metadata, bbox_inches=region)
    return buffer.getvalue()


def format_source_note(summary: BuildSummary, data_source: str | None = None) -> str:
    """Return the sentences that name a figure's `data_source`, a noun phrase that defaults to the build's Gram."""
    return f"From {data_source or summary.gram_description}." + (" Synthetic zoo." if summary.is_synthetic else "")


def create_axes(
    summary: BuildSummary,
    title: str,
    size: tuple[float, float] = (3.5, 2.3),
    *,
    left_margin: float = 0.6,
    right_margin: float = 0.12,
    bottom_margin: float = 0.45,
    top_margin: float = 0.1,
    data_source: str | None = None,
) -> Axes:
    """Return the axes of a new figure, with a title above them and a note that names the data source below.

    Args:
        summary: The build that the data is from.
        title: The figure's title. The figure is at least as wide.
        size: The width and height of the axes, in inches.
        left_margin: In inches.
        right_margin: In inches.
        bottom_margin: In inches, excluding the note.
        top_margin: In inches, excluding the title.
        data_source: As in `format_source_note`.
    """
    from matplotlib.figure import Figure

    axes_width, axes_height = size
    title_width = 1.08 * estimate_text_width(title) * TITLE_FONT_SIZE / POINTS_PER_INCH  # bold is wider
    width = max(left_margin + axes_width + right_margin, title_width + 2 * TEXT_INDENT)
    note_lines = textwrap.wrap(format_source_note(summary, data_source), int(18 * width))
    bottom = bottom_margin + NOTE_LINE_HEIGHT * len(note_lines) + 0.07
    height = bottom + axes_height + top_margin + TITLE_HEIGHT
    figure = Figure((width, height))
    figure.text(TEXT_INDENT / width, 1 - 0.2 / height, title, size=TITLE_FONT_SIZE, weight="bold", gid="title")
    figure.text(TEXT_INDENT / width, 0.06 / height, "\n".join(note_lines), size=SMALL_FONT_SIZE, color=MUTED_COLOUR)
    return figure.add_axes((left_margin / width, bottom / height, axes_width / width, axes_height / height))


def set_axis_titles(axes: Axes, x_title: str, y_title: str = "", y_offset: float = 0.42) -> None:
    """Title the axes, `y_offset` inches from the left. Automatic placement would measure every tick label again."""
    width, height = _get_size_in_inches(axes)
    axes.set(xlabel=x_title, ylabel=y_title)
    axes.xaxis.set_label_coords(0.5, -0.24 / height)
    axes.yaxis.set_label_coords(-y_offset / width, 0.5)


def set_integer_x_ticks(axes: Axes) -> None:
    """Place a few ticks on the x axis, at integers only."""
    from matplotlib.ticker import MaxNLocator

    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))


def compute_label_margin(labels: Sequence[str], font_size: float = SMALL_FONT_SIZE) -> float:
    """Return the margin in inches that the widest of `labels` needs."""
    return 0.15 + max(map(estimate_text_width, labels), default=0) * font_size / POINTS_PER_INCH


def draw_texts(
    axes: Axes,
    texts: Sequence[str],
    positions: Sequence[tuple[float, float]],
    alignment: Literal["left", "center", "right"] = "center",
    *,
    is_rotated: bool = False,
    colour: str = TEXT_COLOUR,
) -> None:
    """Draw small `texts`, centred across their direction on `positions`, which are in data coordinates."""
    from matplotlib.transforms import offset_copy

    from assets_pkg.report.charts.text_series import TextSeries

    along = {"left": LABEL_PADDING, "center": 0, "right": -LABEL_PADDING}[alignment]
    across = BASELINE_OFFSET * SMALL_FONT_SIZE
    x, y = (across, along) if is_rotated else (along, -across)
    transform = offset_copy(axes.transData, axes.get_figure(root=True), x, y, "points")
    options = {"size": SMALL_FONT_SIZE, "ha": alignment, "rotation": 90 if is_rotated else 0, "color": colour}
    axes.add_artist(TextSeries(texts, positions, transform=transform, **options))


def draw_row_labels(axes: Axes, labels: Sequence[str], x: float = -0.5) -> None:
    """Draw `labels` to the left of `x`, at y = 0, 1, ..."""
    draw_texts(axes, labels, [(x, index) for index in range(len(labels))], "right")


def draw_column_labels(axes: Axes, labels: Sequence[str], y: float | None = None, first_x: int = 0) -> None:
    """Draw `labels` below `y` (by default the axes) from `first_x` on. Any above two characters rotates them all."""
    bottom, top = axes.get_ylim()
    y = bottom if y is None else y
    is_rotated = max(map(len, labels), default=0) > 2
    if not is_rotated:
        y += (bottom - top) * 0.09 / _get_size_in_inches(axes)[1]
    positions = [(first_x + index, y) for index in range(len(labels))]
    draw_texts(axes, labels, positions, "right" if is_rotated else "center", is_rotated=is_rotated)


def draw_cell_values(axes: Axes, values: Array, min_magnitude: float = 0) -> None:
    """Print the `values` of a matrix with the limits ±1 in its cells, except those below `min_magnitude`."""
    magnitudes = np.abs(values)
    is_dark = magnitudes >= 0.6
    for colour, mask in ((TEXT_COLOUR, ~is_dark & (magnitudes >= min_magnitude)), ("white", is_dark)):
        texts = [f"{value:z.2f}".replace("-", "−") for value in values[mask]]
        draw_texts(axes, texts, [(j, i) for i, j in np.argwhere(mask).tolist()], colour=colour)


def draw_matrix(
    axes: Axes,
    values: Array,
    colourbar_label: str,
    limits: tuple[float, float],
    colourmap: str = "RdBu_r",
    colourbar_offset: float = 0.12,
) -> None:
    """Draw a matrix as an image, and a colour bar over `limits` at `colourbar_offset` inches to its right.

    The bar is a second image in the same axes, which takes a fraction of the time of `Figure.colorbar`.
    """
    low, high = limits
    options: dict[str, Any] = {"cmap": colourmap, "vmin": low, "vmax": high, "aspect": "auto", "interpolation": "none"}
    row_count, column_count = values.shape
    width, height = _get_size_in_inches(axes)
    left, right, label_x = (column_count * (1 + (colourbar_offset + inches) / width) - 0.5 for inches in (0, 0.1, 0.56))
    bottom = row_count * min(1, 1.6 / height) - 0.5
    gradient = np.linspace(high, low, 128)[:, None]
    axes.imshow(gradient, extent=(left, right, bottom, -0.5), clip_on=False, **options)
    axes.imshow(values, **options)
    axes.set(xlim=(-0.5, column_count - 0.5), ylim=(row_count - 0.5, -0.5))
    axes.set_axis_off()
    ticks = [f"{tick:z.2g}".replace("-", "−") for tick in (high, (low + high) / 2, low)]
    draw_texts(axes, ticks, [(right, y) for y in np.linspace(-0.5, bottom, len(ticks))], "left")
    draw_texts(axes, [colourbar_label], [(label_x, (bottom - 0.5) / 2)], is_rotated=True)


def _get_size_in_inches(axes: Axes) -> tuple[float, float]:
    width, height = np.divide(axes.bbox.size, axes.figure.dpi)
    return width, height


def _apply_fallback_fonts(figure: Figure) -> bool:
    """Give every text the fonts that the figure's characters need, and return whether any was added."""
    from matplotlib.text import Text

    texts = [text for text in figure.findobj(Text) if not text.get_text().isascii()]
    families = find_fallback_families("".join(text.get_text() for text in texts))
    for text in texts if families else []:
        text.set_fontfamily([DEFAULT_FONT_FAMILY, *families])
    return bool(families)


def _remove_title(figure: Figure) -> Bbox:
    """Return the bounding box, in inches, of the rest of the figure."""
    from matplotlib.transforms import Bbox

    next(text for text in figure.texts if text.get_gid() == "title").remove()
    width, height = figure.get_size_inches()
    return Bbox.from_bounds(0, 0, width, height - TITLE_HEIGHT)
