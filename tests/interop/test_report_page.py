"""The report's map and figures in Chromium, and as saved files."""

import base64
import csv
import json
import re
from importlib.resources import files
from itertools import combinations
from pathlib import Path
from xml.etree import ElementTree

import duckdb
import jsonschema
import numpy as np
import pytest
from playwright.sync_api import expect

from assets_pkg.report.build_summary import BuildSummary
from assets_pkg.report.charts.map_spec import build_map_figure
from assets_pkg.report.figures import list_figures
from assets_pkg.report.page import render_report
from catalog.reading import BuildReader
from tests.helpers.figures import stub_figures
from tests.helpers.home import HomeClient
from tests.helpers.zoos import write_planted_zoo
from tests.interop.servers import MARKUP_NAME, open_page

POINTS = "#map-plot .points_marks path"
NAMES = "#map-plot .names_marks text"
MIN_FONT_PIXELS = 7.5
ADAPTER_COUNT = 60
# Twelve labels. "E" is also in every adapter's name.
LABELS = ["E", "ES", *"ABCDFGHIJ", "</script><b>"]
CATEGORY_COLUMN = "a.b[0] \"c\" 'd' \\"
NUMBER_COLUMN = "train.loss"
CATEGORIES = ["') + window.x + ('", "<img src=y>", "constructor"]


@pytest.fixture(scope="module")
def gram_home(tmp_path_factory):
    """A Gram in which the adapters 2 and 3 have nearly the same position."""
    directory = tmp_path_factory.mktemp("gram")
    generator = np.random.default_rng(0)
    vectors = generator.normal(size=(ADAPTER_COUNT, 200)) + generator.normal(size=(3, 200))[np.arange(60) % 3]
    vectors[3] = vectors[2] + 0.01 * generator.normal(size=200)
    names = [MARKUP_NAME, *(f"qwen2.5-7b_lora-r16_trait-e{index:02}x_bf16" for index in range(1, ADAPTER_COUNT))]
    np.savez(directory / "gram.npz", G=vectors @ vectors.T, names=names)
    with (directory / "labels.csv").open("w", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(["adapter", "factor", CATEGORY_COLUMN, NUMBER_COLUMN])
        for index, name in enumerate(names):
            writer.writerow([name, LABELS[index % 12], CATEGORIES[index % 3], index / 7 if index else ""])
    home = HomeClient(directory / "home")
    home.save_settings(draws=20)
    home.run("build", directory / "gram.npz", "--labels", directory / "labels.csv")
    home.names = names
    return home


@pytest.fixture(scope="module")
def sketch_report(tmp_path_factory):
    """The report of a zoo with weights and a training run, in which the sketches' PC1 mirrors the exact PC1."""
    directory = tmp_path_factory.mktemp("sketches")
    home = HomeClient(directory / "home")
    with stub_figures():
        home.build_zoo(write_planted_zoo(directory / "zoo"))
        with duckdb.connect(home.directory / "catalog.duckdb") as connection:
            connection.execute(
                """
                UPDATE results.sketch_pca_scores s SET score = -0.9 * p.score FROM results.pca_scores p
                WHERE s.adapter = p.adapter AND s.component = p.component
                """
            )
            summary = BuildSummary(BuildReader.open(connection))
            summary.assets["trajectories"] = summary.assets["pca"]
            with pytest.MonkeyPatch.context() as monkeypatch:
                paths = [[0, 0.1, 0.3], [0, -0.2]]
                monkeypatch.setattr("assets_pkg.report.charts.map_data.read_paths", lambda *arguments: paths)
                (directory / "report.html").write_text(render_report(summary))
    return directory / "report.html"


@pytest.fixture(scope="module")
def browser_page():
    with open_page("file://") as page:
        yield page


@pytest.fixture
def page(browser_page):
    browser_page.goto("about:blank")
    browser_page.set_viewport_size({"width": 1200, "height": 1000})
    browser_page.errors.clear()
    yield browser_page
    assert browser_page.errors == browser_page.blocked_urls == []


@pytest.fixture
def gram_page(page, gram_home):
    open_report(page, gram_home.directory / "report.html")
    return page


def open_report(page, path):
    page.goto(path.as_uri())
    wait_for_map(page)
    page.locator("#map-plot").scroll_into_view_if_needed()


def wait_for_map(page):
    expect(page.locator("#map-plot")).to_have_attribute("aria-busy", "false")


def select_option(page, control, **option):
    page.select_option(f"#map-{control}", **option)
    wait_for_map(page)


def search_map(page, query):
    page.fill("#map-search", query)
    wait_for_map(page)


def get_point_attributes(page, attribute):
    script = "(points, attribute) => points.map(point => [point.ariaLabel, point.getAttribute(attribute)])"
    return dict(page.locator(POINTS).evaluate_all(script, attribute))


def get_positions(page):
    """Return the points' pixel coordinates within the plot, sorted by name, shape (n, 2)."""
    transforms = get_point_attributes(page, "transform")
    return np.array([re.findall(r"-?[\d.]+", transforms[name])[:2] for name in sorted(transforms)], float)


def get_boxes(page, selector):
    return page.locator(selector).evaluate_all("all => all.map(item => item.getBoundingClientRect().toJSON())")


def hover_point(page, name):
    box = get_boxes(page, POINTS)[list(get_point_attributes(page, "fill")).index(name)]
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)


def fetch_scores(home, component):
    return home.fetch_column("SELECT score FROM pca_scores WHERE component = ? ORDER BY adapter", component)


def assert_positions_match(page, x_values, y_values):
    x_pixels, y_pixels = get_positions(page).T
    assert np.corrcoef(x_pixels, x_values)[0, 1] > 0.99999
    assert np.corrcoef(y_pixels, y_values)[0, 1] < -0.99999


def assert_names_do_not_overlap(page):
    boxes = get_boxes(page, NAMES)
    assert len(boxes) >= 2
    for first, second in combinations(boxes, 2):
        width = min(first["right"], second["right"]) - max(first["left"], second["left"])
        height = min(first["bottom"], second["bottom"]) - max(first["top"], second["top"])
        assert width <= 0 or height <= 0


def test_axes_and_views_show_catalog_values(gram_page, gram_home):
    assert_positions_match(gram_page, fetch_scores(gram_home, 1), fetch_scores(gram_home, 2))
    select_option(gram_page, "x", index=3)
    assert_positions_match(gram_page, fetch_scores(gram_home, 4), fetch_scores(gram_home, 2))
    expect(gram_page.locator("#map-plot .role-axis-title").first).to_contain_text("PC4")
    select_option(gram_page, "x", index=0)
    select_option(gram_page, "view", index=1)
    solution = gram_home.fetch_column("SELECT solution FROM solutions ORDER BY asset")[0]
    assert_positions_match(gram_page, *gram_home.fetch_pattern(solution).T[:2])


def test_search_for_label_matches_only_its_adapters(gram_page, gram_home):
    for query in ("E", "e"):
        search_map(gram_page, query)
        assert set(get_point_attributes(gram_page, "fill")) == set(gram_home.names[::12])
        expect(gram_page.locator("#map-status")).to_have_text("5 of 60 have label E.")
    search_map(gram_page, "TRAIT-E1")
    assert set(get_point_attributes(gram_page, "fill")) == set(gram_home.names[10:20])
    search_map(gram_page, "(")
    assert gram_page.locator(POINTS).count() == gram_page.locator(NAMES).count() == 0


def test_hover_names_match_and_not_dimmed_neighbour(gram_page, gram_home):
    assert np.linalg.norm(np.subtract(*get_positions(gram_page)[2:4])) < 2
    for index in (2, 3):
        search_map(gram_page, gram_home.names[index])
        gram_page.mouse.move(0, 0)
        hover_point(gram_page, gram_home.names[index])
        expect(gram_page.locator("#map-tooltip b")).to_have_text(gram_home.names[index])


def test_colours_are_distinct_and_user_text_stays_text(gram_page, gram_home):
    fills = get_point_attributes(gram_page, "fill")
    assert len({fills[name] for name in gram_home.names[:12]}) == len(set(fills.values())) == 12
    legend = gram_page.locator("#map-plot .role-legend")
    expect(legend).to_contain_text(LABELS[-1])

    select_option(gram_page, "colour", label="cluster")
    cluster_count = gram_home.fetch_value("SELECT count(DISTINCT cluster) FROM clusters")
    assert len(set(get_point_attributes(gram_page, "fill").values())) == cluster_count

    select_option(gram_page, "colour", label=NUMBER_COLUMN)
    fills = get_point_attributes(gram_page, "fill")
    assert fills.pop(MARKUP_NAME) == "#b4bac2"
    greens = [int(re.findall(r"\d+", fills[name])[1]) for name in gram_home.names[1:]]
    assert greens == sorted(set(greens))  # green increases along viridis

    select_option(gram_page, "colour", label=CATEGORY_COLUMN)
    assert set(legend.locator("text").all_text_contents()) == {CATEGORY_COLUMN, *CATEGORIES}
    search_map(gram_page, MARKUP_NAME)
    hover_point(gram_page, MARKUP_NAME)
    score = gram_home.fetch_value("SELECT score FROM pca_scores WHERE adapter = ? AND component = 1", MARKUP_NAME)
    for text in (MARKUP_NAME, f"{CATEGORY_COLUMN}: {CATEGORIES[0]}", f": {score:.4g}"):
        expect(gram_page.locator("#map-tooltip")).to_contain_text(text)
    assert gram_page.locator("img:not([src^='data:'])").count() == 0


def test_map_zooms_and_pans(gram_page):
    original = get_positions(gram_page)
    original_names = gram_page.locator(NAMES).all_text_contents()
    assert_names_do_not_overlap(gram_page)
    [box] = get_boxes(gram_page, "#map-plot")
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    gram_page.mouse.move(x, y)
    gram_page.keyboard.down("Control")
    gram_page.mouse.wheel(0, -300)
    gram_page.keyboard.up("Control")
    expect(gram_page.locator(NAMES)).not_to_have_text(original_names)
    zoomed = get_positions(gram_page)
    assert (np.ptp(zoomed, axis=0) > 1.2 * np.ptp(original, axis=0)).all()
    assert_names_do_not_overlap(gram_page)

    gram_page.mouse.down()
    gram_page.mouse.move(x, y + 40, steps=2)
    gram_page.mouse.up()
    np.testing.assert_allclose(get_positions(gram_page)[:, 1], zoomed[:, 1] + 40, atol=1)
    select_option(gram_page, "colour", label="cluster")
    np.testing.assert_allclose(get_positions(gram_page)[:, 1], zoomed[:, 1] + 40, atol=1)

    for button, expected_scale in (("reset", 1), ("zoom-in", 1.6), ("zoom-out", 1)):
        gram_page.click(f"#map-{button}")
        wait_for_map(gram_page)
        assert np.ptp(get_positions(gram_page)[:, 1]) == pytest.approx(expected_scale * np.ptp(original[:, 1]))


def test_sketch_view_keeps_axes_and_orientation(page, sketch_report):
    open_report(page, sketch_report)
    assert page.locator("#map-plot .trajectories_marks path").count() == 2
    assert page.locator("#map-plot .checkpoints_marks path").count() == 5
    select_option(page, "x", index=2)
    select_option(page, "y", index=0)
    x_pixels, y_pixels = get_positions(page).T
    select_option(page, "view", index=1)
    expect(page.locator("#map-plot .note_marks")).to_contain_text("From sketches")
    assert_positions_match(page, x_pixels, -y_pixels)
    assert page.locator("#map-plot .checkpoints_marks path").count() == 0


def test_back_restores_controls_and_map_together(page, sketch_report, tmp_path):
    open_report(page, sketch_report)
    select_option(page, "view", index=1)
    select_option(page, "y", index=2)
    search_map(page, "a0")
    expected = get_positions(page)
    (tmp_path / "other.html").write_text("<p>other")
    page.goto((tmp_path / "other.html").as_uri())
    page.go_back()
    wait_for_map(page)
    expect(page.locator("#map-view option:checked")).to_contain_text("sketches")
    expect(page.locator("#map-plot .note_marks")).to_contain_text("From sketches")
    np.testing.assert_allclose(get_positions(page), expected, atol=1)


def test_text_is_legible_at_phone_width(gram_page):
    gram_page.set_viewport_size({"width": 390, "height": 800})
    gram_page.wait_for_function("() => document.querySelector('#map-plot svg')?.clientWidth < 390")
    wait_for_map(gram_page)
    gram_page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    assert gram_page.evaluate("document.documentElement.scrollWidth") == 390
    assert min(box["height"] for box in get_boxes(gram_page, "#map-plot text")) >= 10
    assert_names_do_not_overlap(gram_page)
    images = gram_page.locator("figure img").evaluate_all(
        "all => all.map(i => [i.src, i.getBoundingClientRect().width])"
    )
    assert len(images) >= 8
    for uri, width in images:
        svg = base64.b64decode(uri.partition(",")[2]).decode()
        scale = width / float(ElementTree.fromstring(svg).get("viewBox").split()[2])
        assert scale * min(map(float, re.findall(r"font-size: ([\d.]+)px", svg))) >= MIN_FONT_PIXELS


def test_figures_are_downloaded(gram_page):
    downloads = (("map", "SVG", b"<svg"), ("map", "PNG", b"\x89PNG"), ("scree", "PNG", b"\x89PNG"))
    for figure_name, image_format, signature in downloads:
        with gram_page.expect_download() as download:
            gram_page.locator(f"figure[data-name={figure_name}]").get_by_text(f"Save {image_format}").click()
        assert Path(download.value.path()).read_bytes().startswith(signature)


def test_saved_map_is_valid_and_matches_page(gram_page, gram_home):
    with duckdb.connect(gram_home.directory / "catalog.duckdb", read_only=True) as connection:
        summary = BuildSummary(BuildReader.open(connection))
        spec = build_map_figure(summary, "pca")
        [figure] = [figure for figure in list_figures(summary) if figure.is_map]
        svg = figure.render_image(summary, "svg")
        pdf_height = read_pdf_height(figure.render_image(summary, "pdf"))
        assert figure.render_image(summary, "png").startswith(b"\x89PNG")
    schema = json.loads(files("altair").joinpath("vegalite/v6/schema/vega-lite-schema.json").read_text())
    validator = jsonschema.Draft7Validator(schema | {"$ref": "#/definitions/TopLevelLayerSpec"})
    validator.validate(json.loads(json.dumps(spec)))
    root = ElementTree.fromstring(svg)
    fills = {
        path.get("aria-label"): path.get("fill") for path in root.iter() if path.get("aria-label") in gram_home.names
    }
    assert fills == get_point_attributes(gram_page, "fill")
    assert "Map of the adapters" in root.itertext()
    assert pdf_height < float(root.get("height")) - 10  # no title


def read_pdf_height(pdf):
    return float(re.search(rb"/MediaBox \[ ?0 0 [\d.]+ ([\d.]+)", pdf)[1])
