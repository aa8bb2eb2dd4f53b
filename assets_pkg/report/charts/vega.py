"""Vega-Lite's JavaScript for the page, and its static rendering. Both come from vl-convert, offline."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from assets_pkg.report.charts.canvas import PNG_DPI, ImageFormat
from assets_pkg.report.charts.fonts import find_fallback_families
from catalog.files import write_atomic

type Spec = dict[str, Any]

CSS_PIXELS_PER_INCH = 96


@cache
def load_javascript_bundle() -> str:
    """Return the script that defines `vegaEmbed`.

    Bundling takes as long as a small build and depends only on the release of vl-convert, so all homes share one
    copy in the user's cache directory, beside Matplotlib's font list.
    """
    import vl_convert

    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    path = cache_directory / "lora-atlas" / f"vega-embed-{vl_convert.__version__}.js"  # type: ignore[attr-defined]
    with suppress(OSError, UnicodeError):
        return path.read_text("utf-8")
    bundle = vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;")
    with suppress(OSError):
        write_atomic(path, bundle.encode())
    return bundle


def render_spec(spec: Spec, image_format: ImageFormat) -> bytes:
    """Return the image file of a Vega-Lite specification. A PDF has no title."""
    import vl_convert

    if image_format == "pdf":
        spec = {key: value for key, value in spec.items() if key != "title"}
    svg = vl_convert.vegalite_to_svg(spec, allowed_base_urls=[])
    if image_format == "svg":
        return svg.encode()
    # vl-convert selects installed fonts by itself, but does not report missing glyphs.
    find_fallback_families("".join(ElementTree.fromstring(svg).itertext()))
    if image_format == "pdf":
        return vl_convert.svg_to_pdf(svg)
    return vl_convert.svg_to_png(svg, scale=PNG_DPI / CSS_PIXELS_PER_INCH)
