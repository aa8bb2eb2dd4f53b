"""The one Vega-Lite definition of the map, which the page embeds and `report -o` renders.

Users' text occurs only in data rows, parameter values and titles. Field names and expressions are constants
that refer to it by index, so it needs no escaping. The page sets the parameters, the axis titles and the colours.
"""

from typing import Any

from assets_pkg.report.build_summary import BuildSummary
from assets_pkg.report.charts.canvas import format_source_note
from assets_pkg.report.charts.labels import clean_label, estimate_text_width, shorten_labels
from assets_pkg.report.charts.map_data import Colouring, MapAxis, MapData, MapView, read_map_data
from assets_pkg.report.charts.map_names import NAME_FONT_SIZE, build_name_layer
from assets_pkg.report.charts.vega import Spec
from assets_pkg.report.palette import GREY, MUTED_COLOUR, TEXT_COLOUR, WHITE, assign_colours
from assets_pkg.report.redaction import redact_name

MAP_TITLE = "Map of the adapters"
DOMAIN_PADDING = 0.08
MAX_LEGEND_ENTRIES = 24
MAX_ADAPTERS_WITH_LARGE_POINTS = 400
MISSING_CATEGORY = "no value"
KEYING_SHAPES = {1: "triangle-up", -1: "triangle-down", 0: "circle"}

PLOT_TRANSFORMS: list[Spec] = [
    {"calculate": "datum.coordinates[viewIndex][xIndex]", "as": "x"},
    {"calculate": "datum.coordinates[viewIndex][yIndex]", "as": "y"},
    {"filter": "isValid(datum.x) && isValid(datum.y)"},
]
IS_MATCH = "(!matches || matches[datum.index])"
CONFIG: Spec = {
    "font": "Helvetica, Arial, Liberation Sans, sans-serif",
    "background": WHITE,
    "view": {"stroke": GREY},
    "title": {"anchor": "start", "fontSize": 13, "color": TEXT_COLOUR},
    "axis": {
        "domain": False,
        "tickColor": GREY,
        "tickCount": 6,
        "labelColor": MUTED_COLOUR,
        "labelFontSize": 11,
        "labelFlush": False,
        "titleColor": TEXT_COLOUR,
        "titleFontSize": 12,
        "titleFontWeight": "normal",
        "gridColor": {"condition": {"test": "datum.value === 0", "value": GREY}, "value": "#eef0f3"},
    },
    "legend": {"labelFontSize": 11, "titleFontSize": 11, "labelLimit": 0, "symbolLimit": MAX_LEGEND_ENTRIES},
}


def build_map_figure(summary: BuildSummary, asset: str) -> Spec:
    """Return the specification of the first two components of `asset`, which is "pca" or "sketch_pca"."""
    data = read_map_data(summary)
    assert data is not None
    view_index = [view.key for view in data.views].index(asset)
    return _build_spec(summary, data, view_index) | {"title": MAP_TITLE}


def build_map_page_data(summary: BuildSummary) -> dict[str, Any] | None:
    """Return the input of map.js, or None if the build has no principal components."""
    data = read_map_data(summary)
    if data is None:
        return None
    colourings = [
        {
            "title": clean_label(colouring.title),
            "categories": colouring.categories and [redact_name(category) for category in colouring.categories],
            "encoding": _build_colour_encoding(colouring),
        }
        for colouring in data.colourings
    ]
    return {"spec": _build_spec(summary, data, 0), "colourings": colourings, "hasLabels": bool(summary.labels)}


def _build_spec(summary: BuildSummary, data: MapData, view_index: int) -> Spec:
    parameters = {
        "views": [
            {
                "title": view.title,
                "note": format_source_note(summary, view.source),
                "axes": [{"title": axis.title, "domain": _compute_domain(axis)} for axis in view.axes],
            }
            for view in data.views
        ],
        "legendLabels": [shorten_labels(colouring.categories or []) for colouring in data.colourings],
        "viewIndex": view_index,
        "xIndex": 0,
        "yIndex": 1,
        "colourIndex": 0,
        "matches": None,  # whether each adapter matches the search, if there is one
        "xDomain": None,  # overrides the axis's own domain
        "yDomain": None,
    }
    position = _build_position_encoding(data.views[view_index])
    name_layer = build_name_layer([*PLOT_TRANSFORMS, {"filter": IS_MATCH}])
    return {
        "width": 500,
        "height": 420,
        "params": [{"name": name, "value": value} for name, value in parameters.items()],
        "datasets": {"adapters": _build_adapter_rows(data), "checkpoints": _build_checkpoint_rows(data)},
        "data": {"name": "adapters"},
        "layer": [
            *_build_point_layers(data, position),
            *_build_trajectory_layers(position),
            name_layer,
            _build_note_layer(),
        ],
        "config": CONFIG,
    }


def _round_value(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.4g}")


def _compute_domain(axis: MapAxis) -> list[float]:
    values = [0, *axis.values.values(), *(value for path in axis.paths for value in path)]
    padding = DOMAIN_PADDING * (max(values) - min(values)) or 1
    return [min(values) - padding, max(values) + padding]


def _build_adapter_rows(data: MapData) -> list[Spec]:
    return [
        {
            "index": index,
            "name": clean_label(name),
            "label": label,
            "halfWidth": round(NAME_FONT_SIZE * estimate_text_width(label) / 2),
            "keying": data.keyings[index],
            "coordinates": [[_round_value(axis.values.get(name)) for axis in view.axes] for view in data.views],
            "values": [colouring.values[index] for colouring in data.colourings],
        }
        for index, (name, label) in enumerate(zip(data.names, shorten_labels(data.names), strict=True))
    ]


def _build_checkpoint_rows(data: MapData) -> list[Spec]:
    """Only the first view can have trajectories."""
    axes = data.views[0].axes
    return [
        {
            "run": run_index,
            "step": step,
            "coordinates": [[_round_value(axis.paths[run_index][step]) if axis.paths else None for axis in axes]],
        }
        for run_index, path in enumerate(axes[0].paths)
        for step in range(len(path))
    ]


def _build_position_encoding(view: MapView) -> Spec:
    return {
        channel: {
            "field": channel,
            "type": "quantitative",
            "scale": {
                "domain": {"expr": f"{channel}Domain || views[viewIndex].axes[{channel}Index].domain"},
                "nice": False,
                "zero": False,
            },
            "axis": {"title": axis.title, "format": ".6~g"},
        }
        for channel, axis in zip("xy", view.axes[:2], strict=True)
    }


def _build_colour_encoding(colouring: Colouring) -> Spec:
    legend: Spec = {"title": clean_label(colouring.title), "symbolOpacity": 1}
    if colouring.categories is None:
        numbers = [value for value in colouring.values if value is not None]
        return {
            "condition": {"test": "!isValid(datum.values[colourIndex])", "value": GREY},
            "field": "colour",
            "type": "quantitative",
            "scale": {"domain": [min(numbers), max(numbers)], "scheme": {"name": "viridis", "extent": [0, 0.92]}},
            "legend": legend | {"format": ".6~g", "gradientLength": 160},
        }
    colours = dict(enumerate(assign_colours(colouring.categories).values()))
    if None in colouring.values:
        colours[-1] = GREY
    legend["labelExpr"] = f"datum.value < 0 ? '{MISSING_CATEGORY}' : legendLabels[colourIndex][datum.value]"
    return {
        "field": "colour",
        "type": "nominal",
        "scale": {"domain": list(colours), "range": list(colours.values())},
        "legend": legend if any(colouring.categories) else None,
    }


def _build_point_layers(data: MapData, position: Spec) -> list[Spec]:
    """Adapters that do not match the search are in a lower layer without tooltips, so they cannot cover a match."""
    size = 75 if len(data.names) <= MAX_ADAPTERS_WITH_LARGE_POINTS else 20
    mark = {"type": "point", "filled": True, "size": size, "clip": True}
    encoding = dict(position)
    if any(data.keyings):
        keyings = [keying for keying in KEYING_SHAPES if keying in data.keyings]
        encoding["shape"] = {
            "field": "keying",
            "type": "nominal",
            "scale": {"domain": keyings, "range": [KEYING_SHAPES[keying] for keying in keyings]},
            "legend": {
                "labelExpr": "['negative', 'none', 'positive'][datum.value + 1]",
                "symbolOpacity": 1,
                "symbolFillColor": MUTED_COLOUR,
            },
        }
    colour = "isValid(datum.values[colourIndex]) ? datum.values[colourIndex] : -1"
    # Without a modifier key, the wheel scrolls the page.
    zoom = {"type": "interval", "zoom": "wheel![event.ctrlKey || event.metaKey]"}
    return [
        {
            "name": "dimmed",
            "transform": [*PLOT_TRANSFORMS, {"filter": f"!{IS_MATCH}"}],
            "mark": mark | {"color": GREY, "opacity": 0.3, "aria": False},
            "encoding": encoding,
        },
        {
            "name": "points",
            "params": [{"name": "zoom", "select": zoom, "bind": "scales"}],
            "transform": [*PLOT_TRANSFORMS, {"filter": IS_MATCH}, {"calculate": colour, "as": "colour"}],
            "mark": mark | {"opacity": 0.88},
            "encoding": {
                **encoding,
                "color": _build_colour_encoding(data.colourings[0]),
                "description": {"field": "name"},
                "tooltip": {"field": "name"},
            },
        },
    ]


def _build_trajectory_layers(position: Spec) -> list[Spec]:
    layer = {"data": {"name": "checkpoints"}, "transform": [{"filter": "viewIndex === 0"}, *PLOT_TRANSFORMS]}
    mark = {"color": MUTED_COLOUR, "strokeWidth": 1, "clip": True, "aria": False}
    return [
        layer
        | {
            "name": "trajectories",
            "mark": mark | {"type": "line", "strokeDash": [4, 3]},
            "encoding": position | {"detail": {"field": "run"}, "order": {"field": "step"}},
        },
        layer | {"name": "checkpoints", "mark": mark | {"type": "point", "size": 16}, "encoding": position},
    ]


def _build_note_layer() -> Spec:
    text = "views[viewIndex].note + (viewIndex === 0 && length(data('checkpoints')) ? ' Dashed: training runs.' : '')"
    return {
        "name": "note",
        "data": {"values": [{}]},
        "mark": {
            "type": "text",
            "text": {"expr": text},
            "x": 0,
            "y": -8,
            "clip": False,
            "align": "left",
            "limit": {"expr": "width"},
            "fontSize": NAME_FONT_SIZE,
            "color": MUTED_COLOUR,
        },
    }
