"""A Matplotlib artist for many labels. Importing this module imports Matplotlib."""

from collections.abc import Sequence
from typing import Any

from matplotlib.backend_bases import RendererBase
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.text import Text


class TextSeries(Text):
    """Single-line texts in one style, each with its baseline at one of `positions`.

    Measuring glyphs takes most of the time of a chart with many labels. An SVG viewer aligns text by itself, so for
    SVG nothing is measured.
    """

    def __init__(self, texts: Sequence[str], positions: Sequence[tuple[float, float]], **options: Any) -> None:
        super().__init__(text="".join(texts), va="baseline", rotation_mode="anchor", clip_on=False, **options)
        self._entries = list(zip(texts, positions, strict=True))

    def draw(self, renderer: RendererBase) -> None:
        """Draw every text."""
        assert self.figure is not None
        is_svg = isinstance(self.figure.canvas, FigureCanvasSVG)
        context = renderer.new_gc()
        context.set_foreground(self.get_color())
        _, canvas_height = renderer.get_canvas_width_height()
        for text, position in self._entries:
            self.set_position(position)
            if is_svg:
                x, y = self.get_transform().transform(position)
                font = self.get_fontproperties()
                renderer.draw_text(context, x, canvas_height - y, text, font, self.get_rotation(), mtext=self)
            else:
                self.set_text(text)
                super().draw(renderer)
        context.restore()
