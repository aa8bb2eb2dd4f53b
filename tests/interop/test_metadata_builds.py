import csv

import duckdb
import numpy as np
import pytest

from assets_pkg.analysis.gram import Gram
from assets_pkg.analysis.metadata_directions import find_metadata_coefficients
from assets_pkg.api.analysis import read_labels
from assets_pkg.api.gram import write_gram
from assets_pkg.api.metadata import analyse_metadata
from assets_pkg.report.build_summary import BuildSummary
from assets_pkg.report.topics.metadata import read_metadata
from catalog.reading import BuildReader

pytestmark = pytest.mark.usefixtures("blank_figures")


def test_metadata_reaches_catalog_report_and_api(home, tmp_path):
    updates = np.random.default_rng(0).normal(size=(12, 40)) + 2 * (np.arange(12) < 6)[:, None]
    gram = Gram(tuple(f"task{index // 2}_s{index % 2}" for index in range(12)), updates @ updates.T)
    write_gram(gram, tmp_path / "gram.npz")
    labels_path = tmp_path / "labels.csv"
    rows = [f"{name},{'ab'[index < 6]},{updates[index, 0] if index else ''}" for index, name in enumerate(gram.names)]
    labels_path.write_text("\n".join(["adapter,<i>kind,dose", *rows]), "utf-8")
    summary = home.run("build", tmp_path / "gram.npz", "--labels", labels_path).stdout

    assert "6 independent units" in summary
    assert "<i>kind" not in (home.directory / "report.html").read_text("utf-8")
    expected = analyse_metadata(gram, read_labels(labels_path)).to_frame().p_value.to_dict()
    assert dict(home.fetch_rows("SELECT column_name, p_value FROM metadata_tests")) == expected
    with duckdb.connect(home.directory / "catalog.duckdb", read_only=True) as connection:
        metadata = read_metadata(BuildSummary(BuildReader.open(connection)))
    for direction in ("trend/dose", "contrast/<i>kind/a/b"):
        coefficients = find_metadata_coefficients(metadata, direction)
        stored = home.fetch_column("SELECT coefficient FROM directions WHERE direction = ? ORDER BY adapter", direction)
        np.testing.assert_allclose(stored, coefficients / np.linalg.norm(coefficients @ updates), atol=1e-9)


@pytest.mark.parametrize("zoo_name", ["low_drift", "high_drift"])
def test_only_true_groups_of_replicates_are_significant(zoo_name, data, home, tmp_path):
    directory = data / "multi_seed" / zoo_name
    header, *rows = csv.reader((directory / "metadata.csv").read_text("utf-8").splitlines())
    behaviours = list(dict.fromkeys(row[1] for row in rows))
    table = [[*header, "crossed"], *([*row, f"g{behaviours.index(row[1]) % 4}"] for row in rows)]
    (tmp_path / "labels.csv").write_text("\n".join(map(",".join, table)), "utf-8")
    home.run("build", directory / "adapters", "--labels", tmp_path / "labels.csv")

    p_values = dict(home.fetch_rows("SELECT column_name, p_value FROM metadata_tests"))
    assert p_values["family"] < 0.005
    assert p_values["crossed"] > 0.9
    assert p_values["behaviour"] is None
    query = "SELECT max(r_squared) FROM metadata_components WHERE column_name = 'seed' AND component <= 2"
    assert home.fetch_value(query) < 0.1
