"""The layer of the map that names points. Vega-Lite has no label placement, so transforms do it, at every zoom."""

from assets_pkg.report.charts.vega import Spec
from assets_pkg.report.palette import TEXT_COLOUR

MAX_NAMED_POINTS = 36
# Names avoid only this many of the outermost points, since the work is their product with MAX_NAMED_POINTS.
MAX_AVOIDED_POINTS = 150
# Above this many visible points, a name that would cover a point is omitted.
MAX_UNCROWDED_POINTS = 6
# In pixels.
NAME_FONT_SIZE = 10
NAME_HEIGHT = 13
NAME_OFFSET = 11
POINT_RADIUS = 3

NAME_FIELDS = ["rank", "label", "halfWidth", "nameX", "pointY", "isCrowded"]
SIDE_FIELDS = ["coversAbove", "coversBelow", "side"]


def build_name_layer(transforms: list[Spec]) -> Spec:
    """Return a layer that names the outermost visible points, above or below them, so that no names overlap.

    Args:
        transforms: Those that select the adapters to name, and set their fields `x` and `y`.
    """
    distance = "pow((datum.pointX - scale('x', 0)) / width, 2) + pow((datum.pointY - scale('y', 0)) / height, 2)"
    outward_side = "datum.pointY < height / 2 ? -1 : 1"
    is_covering = "(datum.side < 0 ? datum.coversAbove : datum.coversBelow)"
    return {
        "name": "names",
        "transform": [
            *transforms,
            {"calculate": "scale('x', datum.x)", "as": "pointX"},
            {"calculate": "scale('y', datum.y)", "as": "pointY"},
            {"filter": "inrange(datum.pointX, [0, width]) && inrange(datum.pointY, [0, height])"},
            {"calculate": distance, "as": "distance"},
            {"window": [{"op": "row_number", "as": "rank"}], "sort": [{"field": "distance", "order": "descending"}]},
            {"filter": f"datum.rank <= {MAX_AVOIDED_POINTS}"},
            {"calculate": "clamp(datum.pointX, datum.halfWidth, width - datum.halfWidth)", "as": "nameX"},
            *_build_pair_transforms({"coversAbove": _format_cover_test(-1), "coversBelow": _format_cover_test(1)}, []),
            # `side` is -1 above the point and 1 below it.
            {
                "calculate": f"datum.coversAbove === datum.coversBelow ? ({outward_side}) : datum.coversAbove ? 1 : -1",
                "as": "side",
            },
            {"filter": f"!(datum.isCrowded && {is_covering})"},
            *_build_pair_transforms({"overlaps": _format_overlap_test()}, SIDE_FIELDS),
            {"calculate": "datum.overlaps ? -datum.side : datum.side", "as": "side"},
            {"filter": f"!(datum.isCrowded && {is_covering})"},
            *_build_pair_transforms({"overlaps": _format_overlap_test()}, SIDE_FIELDS),
            {"filter": "!datum.overlaps"},
        ],
        "mark": {
            "type": "text",
            "x": {"expr": "datum.nameX"},
            "y": {"expr": _format_name_y("datum")},
            "fontSize": NAME_FONT_SIZE,
            "color": TEXT_COLOUR,
            "clip": True,
            "aria": False,
        },
        "encoding": {"text": {"field": "label"}},
    }


def _build_pair_transforms(tests: dict[str, str], kept_fields: list[str]) -> list[Spec]:
    """Set each field in `tests` to whether its expression holds for any `datum.other`, and keep only named points."""
    return [
        {"joinaggregate": [{"op": "values", "field": "rank", "as": "others"}]},
        {"filter": f"datum.rank <= {MAX_NAMED_POINTS}"},
        {"calculate": f"datum.isCrowded || length(datum.others) > {MAX_UNCROWDED_POINTS}", "as": "isCrowded"},
        {"flatten": ["others"], "as": ["other"]},
        *({"calculate": f"{test} ? 1 : 0", "as": field} for field, test in tests.items()),
        {
            "aggregate": [{"op": "max", "field": field, "as": field} for field in tests],
            "groupby": [*NAME_FIELDS, *kept_fields],
        },
    ]


def _format_name_y(row: str) -> str:
    return f"({row}.pointY + {NAME_OFFSET} * {row}.side)"


def _format_cover_test(side: int) -> str:
    return (
        f"abs(datum.other.pointX - datum.nameX) < datum.halfWidth + {POINT_RADIUS}"
        f" && abs(datum.other.pointY - datum.pointY - ({side * NAME_OFFSET})) < {NAME_FONT_SIZE / 2 + POINT_RADIUS}"
    )


def _format_overlap_test() -> str:
    return (
        "datum.other.rank < datum.rank"
        " && abs(datum.other.nameX - datum.nameX) < datum.other.halfWidth + datum.halfWidth + 2"
        f" && abs({_format_name_y('datum.other')} - {_format_name_y('datum')}) < {NAME_HEIGHT}"
    )
