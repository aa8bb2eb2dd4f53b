"""The labels, colours, fonts and content of the charts."""

import logging
import re

import pytest

from assets_pkg.report.build_summary import BuildSummary
from assets_pkg.report.charts import fonts
from assets_pkg.report.charts.labels import MAX_LABEL_LENGTH, shorten_labels
from assets_pkg.report.charts.parallel_analysis import draw_parallel_analysis
from assets_pkg.report.charts.pca import count_components_above, draw_scree
from assets_pkg.report.figures import list_figures
from assets_pkg.report.palette import GREY, assign_colours
from catalog.reading import BuildReader
from catalog.rows.comparisons import ComparisonRow
from tests.helpers.released_catalog import extract_released_catalog


@pytest.fixture(scope="module")
def summary(tmp_path_factory):
    with extract_released_catalog(tmp_path_factory.mktemp("released")).open_draft() as connection:
        yield BuildSummary(BuildReader.open(connection))


def test_long_names_lose_shared_words():
    names = [
        f"qwen2.5-7b_lora-r16_trait-{trait}_seed{seed}" for trait, seed in (("warm", 42), ("cold", 42), ("cold", 7))
    ]
    assert shorten_labels([*names, "lora-r16"]) == ["warm_seed42", "cold_seed42", "cold_seed7", "lora-r16"]


@pytest.mark.parametrize(
    "names",
    [
        [f"{'x' * 30}{index}{'y' * 30}" for index in range(12)],
        [f"{model}_lora-r16_trait-{trait}_checkpoint-final" for model in ("qwen2.5-7b", "llama-3-8b") for trait in "ab"]
        + ["an unrelated and rather long name"],
    ],
)
def test_short_labels_are_distinct(names):
    labels = shorten_labels(names)
    assert len(set(labels)) == len(names)
    assert max(map(len, labels)) <= MAX_LABEL_LENGTH


@pytest.mark.parametrize("count", [11, 40, 600])
def test_colours_do_not_repeat(count):
    colours = assign_colours([str(index) for index in range(count)]).values()
    assert len({colour.lower() for colour in colours} - {GREY}) == count


def test_missing_glyph_is_reported_once(monkeypatch, caplog):
    monkeypatch.setattr(fonts, "_list_font_paths", list)
    monkeypatch.setattr(fonts, "_reported_characters", set())
    with caplog.at_level(logging.WARNING):
        assert fonts.find_fallback_families("é 形") == fonts.find_fallback_families("形") == []
    [message] = caplog.messages
    assert "'形'" in message
    assert "fonts-noto-cjk" in message


def test_reduced_scree_shows_its_own_spectrum_null_and_counts(summary):
    def fetch_column(query):
        return [value for (value,) in summary.build.connection.execute(query).fetchall()]

    condition = "matrix = 'uncentred' AND reduction = 'reduced'"
    [retained] = fetch_column(f"SELECT retained FROM parallel_analysis WHERE {condition} AND is_reference")
    [n_obs] = fetch_column("SELECT DISTINCT n_obs FROM parallel_analysis WHERE is_reference")
    [extracted] = fetch_column("SELECT k FROM solutions WHERE asset = 'fa_uncentred_hypothesis'")
    observed, null, *marks = draw_parallel_analysis(summary, "uncentred", "reduced").lines
    assert list(observed.get_ydata()) == fetch_column(
        f"SELECT eigenvalue FROM eigenvalues WHERE {condition} ORDER BY rank LIMIT 20"
    )
    assert list(null.get_ydata()) == fetch_column(
        f"SELECT threshold FROM parallel_thresholds WHERE {condition} AND n_obs = {n_obs} ORDER BY rank LIMIT 20"
    )
    assert [mark.get_label() for mark in marks] == [f"{extracted} extracted", f"{retained} retained"]


def test_only_leading_components_count_as_above_control(summary):
    summary.build.connection.execute(
        """
        UPDATE results.comparison_scree c SET variance_share = p.variance_share * if(c.component = 3, 2, 0.5)
        FROM pca_components p WHERE c.component = p.component
        """
    )
    other = summary.build.read_rows(ComparisonRow)[0].other
    assert count_components_above(summary, other) == 2
    assert draw_scree(summary).lines[0].get_label().endswith(": 2 components above it")


def test_pdf_has_no_title(summary):
    figure = list_figures(summary)[0]
    svg = figure.render_image(summary, "svg").decode()
    pdf_height = re.search(rb"/MediaBox \[ 0 0 [\d.]+ ([\d.]+)", figure.render_image(summary, "pdf"))[1]
    title_y = re.search(r'y="([\d.]+)"[^>]*>PCA scree<', svg)[1]
    assert float(pdf_height) < float(re.search(r'height="([\d.]+)pt"', svg)[1]) - float(title_y)
