"""The report and its figures, as a build and `lora-atlas report` write them."""

import base64
import re
import shutil
from xml.etree import ElementTree

import pytest

from tests.helpers.figures import stub_figures
from tests.helpers.report_text import assert_page_is_readable, extract_text
from tests.helpers.zoos import write_planted_zoo

pytestmark = pytest.mark.slow

MARKUP_NAME = "<img src=x>\"'; --"
EXPECTED_HEADINGS = [
    "Findings",
    "Map",
    "Similarity of every pair",
    "Which are alike?",
    "What the metadata explains",
    "Where in the network",
    "How the adapters vary",
    "How many factors?",
    "5 centred factors",
    "5 uncentred factors",
    "How far to trust the results",
    "Provenance",
]
TERM_DEFINITIONS = {
    "Φ": "is the matrix of correlations",
    "Eval": "is not a label",
    "communality": ": the share of its squared norm",
    "N": "independent entries",
    "silhouette": "measures how much closer",
    "congruence": "is the cosine between",
}


def extract_body(page):
    return page[page.index('<section id="findings">') : page.index("</body>")]


@pytest.fixture(scope="module")
def markup_home(planted_home, tmp_path_factory):
    """Build 2 has markup and control characters in its names, and a deleted source. Its summary is in `.summary`."""
    directory = tmp_path_factory.mktemp("markup")
    zoo = write_planted_zoo(directory / "zoo")
    for old_name, new_name in (("a00", MARKUP_NAME), ("a01", "=1+1"), ("a02", "$\\frac{$ \x1b[2J 形")):
        (zoo.directory / old_name).rename(zoo.directory / new_name)
    zoo.labels_path.write_text(zoo.labels_path.read_text().replace("X", "</script><b>"))
    home = planted_home.copy_to(directory / "home")
    home.summary = home.build_zoo(zoo).stdout
    shutil.rmtree(zoo.directory)
    return home


def test_report_is_self_contained_and_ordered(demo_home):
    page = re.sub("<script.*?</script>", "", (demo_home.directory / "report.html").read_text(), flags=re.DOTALL)
    assert re.findall("<h2>(.*?)</h2>", page) == EXPECTED_HEADINGS
    assert all(url.startswith(("data:", "#")) for url in re.findall('(?:src|href)="(.*?)"', page))


def test_terms_are_defined_at_first_use(demo_home):
    text = extract_text((demo_home.directory / "report.html").read_text())
    for term, definition in TERM_DEFINITIONS.items():
        end = re.search(rf"\b{term}\b", text, re.IGNORECASE if len(term) > 1 else re.NOFLAG).end()
        assert text[end:].lstrip().startswith(definition), text[end - 80 : end + 80]


def test_text_is_plain_and_links_resolve(demo_home, planted_home):
    for home in (demo_home, planted_home):
        assert_page_is_readable((home.directory / "report.html").read_text())


def test_saved_figures_state_their_source(demo_home, tmp_path):
    demo_home.run("report", "-o", tmp_path)
    figures = {path.stem: path.read_text() for path in tmp_path.glob("build_1/*.svg")}
    assert len(figures) == 16
    assert all("Synthetic zoo" in svg for svg in figures.values())
    inexact_names = {name for name, svg in figures.items() if "From the exact Gram" not in svg}
    assert inexact_names == {"scatter_sketch_pca", "scree_sketch_pca"}
    assert all((tmp_path / f"build_1/{name}.pdf").read_bytes().startswith(b"%PDF") for name in figures)
    assert all((tmp_path / f"build_1/{name}.png").read_bytes().startswith(b"\x89PNG") for name in figures)


def test_earlier_report_needs_only_catalog(markup_home, zoo, tmp_path):
    home = markup_home.copy_to(tmp_path / "home")
    report_path = home.directory / "report.html"
    earlier_page = report_path.read_text()
    with stub_figures():
        home.build_zoo(zoo)
    for directory in (zoo.directory, home.directory / "cache", home.directory / "artifacts"):
        shutil.rmtree(directory)
    home.run("report", "--build", 2, "-o", tmp_path)
    saved_page = (tmp_path / "build_2/report.html").read_text()
    assert "This is an older report: the current results are those of build 3." in saved_page
    assert extract_body(saved_page) == extract_body(earlier_page) != extract_body(report_path.read_text())
    for table_path in (tmp_path / "build_2/tables").glob("*.csv"):
        assert table_path.with_suffix(".tex").exists()
    assert "\n'=1+1," in (tmp_path / "build_2/tables/loadings_centred_k2.csv").read_text()


def test_names_are_escaped(markup_home):
    assert "\x1b" not in markup_home.summary
    page = (markup_home.directory / "report.html").read_text()
    assert "<img src=x" not in page
    assert "</script><b>" not in page
    assert "&lt;img src=x&gt;" in page
    figures = [ElementTree.fromstring(base64.b64decode(svg)) for svg in re.findall('svg\\+xml;base64,(.*?)"', page)]
    assert any(MARKUP_NAME in figure.itertext() for figure in figures)
    assert markup_home.fetch_value("SELECT count(*) FROM gram WHERE adapter_a = ?", MARKUP_NAME) == 12
    assert "\n'=1+1\n" in markup_home.run("sql", "SELECT adapter FROM adapters", "--format", "csv").stdout
