"""The asset graph, run and read as the Dagster UI does."""

import json
from itertools import pairwise

import dagster as dg
import numpy as np
import pytest

from assets_pkg.assets import diagnostics, outputs
from assets_pkg.compute.inner_product_cache import InnerProductCache, InnerProducts
from assets_pkg.definitions import ASSET_NAMES, build_definitions, defs
from resources.compute import ModalResource
from tests.helpers.dagster_runs import (
    get_check_statuses,
    get_failure_messages,
    get_latest_materialization,
    get_latest_versions,
    get_run_status,
    list_materialized_assets,
    list_stale_assets,
    materialize,
    open_home_instance,
    reexecute,
)
from tests.helpers.zoos import assert_gram_matches_dense

pytestmark = pytest.mark.slow


def fetch_versions(home):
    return dict(home.fetch_rows("SELECT asset, version FROM assets"))


def test_definitions_are_described_and_versioned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    definitions = defs()
    dg.Definitions.validate_loadable(definitions)
    specs = definitions.resolve_all_asset_specs()
    assert {spec.key.to_user_string() for spec in specs if spec.code_version} == set(ASSET_NAMES)
    assets = [asset for asset in definitions.assets if isinstance(asset, dg.AssetsDefinition)]
    check_specs = [spec for asset in assets for spec in asset.check_specs]
    assert len(check_specs) == 30
    assert all(item.description for item in (*specs, *check_specs, *definitions.sensors, *definitions.schedules))
    assert list(tmp_path.iterdir()) == []


def test_each_asset_is_a_step(demo_home):
    with open_home_instance(demo_home) as instance:
        steps = instance.get_run_step_stats(demo_home.fetch_value("SELECT dagster_run_id FROM builds"))
    steps.sort(key=lambda step: step.start_time)
    assert sorted(step.step_key for step in steps) == sorted(ASSET_NAMES)
    for step, next_step in pairwise(steps):
        [materialization] = step.materialization_events
        assert step.start_time < materialization.timestamp <= next_step.start_time


def test_metadata_matches_catalog(demo_home):
    assert get_latest_versions(demo_home) == fetch_versions(demo_home)
    with open_home_instance(demo_home) as instance:
        metadata = {asset: get_latest_materialization(instance, asset).metadata for asset in ASSET_NAMES}
    for asset, name, value in demo_home.fetch_rows("FROM metrics WHERE value IS NOT NULL"):
        assert metadata[asset][name].value == pytest.approx(value, rel=1e-5)
    assert metadata["fa_centred_hypothesis"]["converged"] == dg.MetadataValue.bool(True)
    assert metadata["catalog"]["build_id"].value == 1
    assert all("synthetic" in values["note"].value for asset, values in metadata.items() if asset != "input_roots")

    tables = {asset: values["table"] for asset, values in metadata.items() if "table" in values}
    assert set(ASSET_NAMES) - set(tables) == {
        "sketches",
        "input_roots",
        "trajectories",
        "factor_names",
        "catalog",
        "report",
    }
    for asset, table in tables.items():
        assert {column.name for column in table.schema.columns} == set(table.records[0].data)
        assert all(column.description for column in table.schema.columns)
        assert metadata[asset]["dagster/column_schema"].schema == table.schema
    assert tables["parallel_centred"].records[0].data["decided"] is True


def test_checks_match_catalog(demo_home):
    passed_checks = demo_home.fetch_column("SELECT asset || '.' || name FROM checks WHERE passed")
    expected = dict.fromkeys(passed_checks, "SUCCEEDED") | {"factor_names.names_found": "SKIPPED"}
    assert get_check_statuses(demo_home) == expected


def test_assets_with_a_figure_link_have_figures(demo_home):
    specs = build_definitions(demo_home.directory).resolve_all_asset_specs()
    with open_home_instance(demo_home) as instance:
        records = {spec.key: instance.fetch_observations(spec.key, limit=1).records for spec in specs}
    figures = {key: latest[0].asset_observation.metadata for key, latest in records.items() if latest}
    assert set(figures) == {spec.key for spec in specs if "figures" in spec.metadata} and len(figures) == 12
    assert all("](data:image/svg+xml" in value.value for values in figures.values() for value in values.values())


def test_launchpad_defaults_come_from_settings(home):
    home.save_settings(reference_n=300, include=["a*"], modal={"cpu": 2})
    definitions = build_definitions(home.directory)
    assert isinstance(definitions.resources["modal"], ModalResource)
    schema = definitions.resolve_job_def("build").run_config_schema.config_type
    defaults = {key: value.get("config") for key, value in schema.fields["resources"].default_value.items()}
    assert (defaults["analysis"]["reference_n"], defaults["analysis"]["factors"]) == (300, 0)
    assert (defaults["selection"]["include"], defaults["compute"]["engine"]) == (["a*"], "local")
    assert (defaults["modal"]["cpu"], defaults["modal"]["max_containers"]) == (2, 8)
    assert str(home.directory) not in json.dumps(defaults)
    assert {key for key, config in defaults.items() if config} == {"analysis", "compute", "dask", "modal", "selection"}


def test_launchpad_overrides_apply_to_one_run(built_home, tmp_path):
    built_home.save_settings(exclude=["a1*"])
    settings_text = (built_home.directory / "atlas.toml").read_text()
    analysis = {"factors": 1, "reference_n": 200, "tolerance": 0.005, "seed": 3}
    assert materialize(built_home, analysis=analysis, selection={"exclude": ["a00"]}, modal={"cpu": 1.5}).success

    assert built_home.fetch_rows("SELECT build_id, started_by FROM builds WHERE is_current") == [(2, "ui")]
    recorded = json.loads(built_home.fetch_value("SELECT settings FROM builds WHERE is_current"))
    assert analysis.items() <= recorded.items() and recorded["modal"]["cpu"] == 1.5
    assert built_home.fetch_metric("k", "fa_centred_hypothesis") == 1
    assert built_home.fetch_metric("reference_n", "parallel_centred") == 200
    assert built_home.fetch_column("SELECT adapter FROM adapters ORDER BY 1") == [f"a{i:02}" for i in range(1, 12)]
    assert (built_home.directory / "atlas.toml").read_text() == settings_text
    assert "Wrote" in built_home.run("export", "pc1", "-o", tmp_path / "pc1").stdout  # a10 and a11 are found


def test_asset_error_fails_only_its_step_and_can_be_reexecuted(built_home, zoo, monkeypatch):
    zoo.write_adapter("a00", seed=1)
    with monkeypatch.context() as patch:
        patch.setattr(diagnostics, "compute_influence", lambda *_: 1 / 0)
        result = materialize(built_home)
    finished_assets = set(ASSET_NAMES) - {"influence", "catalog", "report"}
    assert list(get_failure_messages(result)) == ["influence"]
    assert list_materialized_assets(result) == finished_assets
    assert set(built_home.fetch_column("SELECT asset FROM history.assets WHERE build_id = 2")) == finished_assets
    [(status, error)] = built_home.fetch_rows("SELECT status, error FROM builds WHERE build_id = 2 AND NOT is_current")
    assert status == "failed" and error.startswith("influence: ZeroDivisionError")
    assert list_stale_assets(built_home) == {"influence", "catalog"}

    assert reexecute(built_home, result.dagster_run) == {"influence", "catalog", "report"}
    assert built_home.fetch_rows("SELECT build_id, status FROM builds WHERE is_current") == [(3, "success")]
    assert get_latest_versions(built_home) == fetch_versions(built_home) and not list_stale_assets(built_home)
    assert_gram_matches_dense(built_home.fetch_gram(), zoo.directory)


def test_single_asset_uses_latest_upstream_results(built_home, zoo):
    original_gram = built_home.fetch_gram()
    zoo.write_adapter("a00", seed=1)
    assert list_materialized_assets(materialize(built_home, "pca")) == {"pca"}
    assert get_latest_versions(built_home) == fetch_versions(built_home)
    assert list_stale_assets(built_home) == {"adapters", "labels"}  # the copy has its own labels file

    assert list_materialized_assets(materialize(built_home, "adapters", "gram")) == {"adapters", "gram"}
    readers = {
        "labels",
        "sketches",
        "similarity",
        "module_grams",
        "sketch_pca",
        "influence",
        "neighbours",
        "trajectories",
    }
    readers |= {"adapter_metadata", "module_separation"}
    assert list_stale_assets(built_home) == readers | {"input_roots", "catalog"}
    assert np.array_equal(built_home.fetch_gram(), original_gram)

    materialize(built_home, "pca")  # from the stale centred_gram, which does not make `gram` fresh again
    assert built_home.fetch_column("SELECT status FROM builds ORDER BY build_id") == ["success", *["partial"] * 3]
    # Under this metric `input_roots` is absent, whatever the adapters are.
    assert built_home.fetch_column("SELECT asset FROM freshness WHERE stale IS NOT true") == ["input_roots"]
    assert built_home.run("lineage", "pca", "--build", 4).stdout.count("\n") == 7

    built_home.run("prune", "--keep", 1, "--yes")  # build 3 has the latest `gram`
    assert built_home.fetch_column("SELECT build_id FROM builds ORDER BY 1") == [1, 3, 4]

    for asset in ("sketch_pca", "catalog"):
        assert "two versions of `" in get_failure_messages(materialize(built_home, asset))[asset]
    failures = get_failure_messages(materialize(built_home, "catalog", analysis={"seed": 1}))
    assert "computed with seed=0, but this run has seed=1" in failures["catalog"]
    assert built_home.fetch_value("SELECT build_id FROM builds WHERE is_current") == 1


def test_single_asset_needs_its_upstream(home, zoo):
    home.save_settings(source=str(zoo.directory))
    assert "`centred_gram` has no valid result" in get_failure_messages(materialize(home, "pca"))["pca"]
    assert materialize(home, "adapters", "gram", "input_roots", "similarity", "centred_gram", "pca").success
    assert home.fetch_value("SELECT count(*) FROM pca_components") == 11

    zoo.write_adapter("a00", seed=1)
    assert "Materialize `adapters` first" in get_failure_messages(materialize(home, "sketches"))["sketches"]


@pytest.mark.parametrize(
    ("module", "function", "is_published"),
    [(diagnostics, "compute_influence", False), (outputs, "render_report", True)],
    ids=["before_catalog", "after_catalog"],
)
def test_cancelled_run_agrees_with_catalog(module, function, is_published, built_home, monkeypatch):
    def cancel_run(*_):
        context = dg.AssetExecutionContext.get()
        context.instance.report_run_canceling(context.run)
        raise dg.DagsterExecutionInterruptedError

    monkeypatch.setattr(module, function, cancel_run)
    result = materialize(built_home, analysis={"factors": 1})
    assert get_run_status(built_home, result.run_id) == "CANCELED"
    rows = built_home.fetch_rows("SELECT status, is_current FROM builds WHERE build_id = 2")
    assert rows == [("interrupted", is_published)]

    # Each asset's version in the UI is its version in the latest build that has it.
    latest_versions = built_home.fetch_rows("SELECT asset, arg_max(version, build_id) FROM history.assets GROUP BY 1")
    assert get_latest_versions(built_home) == dict(latest_versions)
    with open_home_instance(built_home) as instance:
        published_build_id = get_latest_materialization(instance, "catalog").metadata["build_id"].value
    assert published_build_id == built_home.fetch_value("SELECT build_id FROM builds WHERE is_current")
    assert built_home.fetch_metric("k", "fa_centred_hypothesis") == (1 if is_published else 2)
    assert ("catalog" in list_stale_assets(built_home)) != is_published
    assert built_home.fetch_value("SELECT stale FROM freshness WHERE asset = 'fa_centred_hypothesis'") != is_published


def test_run_stops_when_it_is_only_marked_as_cancelled(built_home, monkeypatch):
    def mark_run_as_cancelled(*_):
        context = dg.AssetExecutionContext.get()
        context.instance.report_run_canceled(context.run)
        return []

    monkeypatch.setattr("assets_pkg.assets.inputs.check_norms", mark_run_as_cancelled)
    assert list_materialized_assets(materialize(built_home)) == {"adapters"}
    assert built_home.fetch_rows("SELECT status, is_current FROM builds WHERE build_id = 2") == [("interrupted", False)]


@pytest.mark.parametrize(
    ("check", "cell", "value"), [("finite", "1,nan", np.nan), ("symmetric", "1,0.9", 0.9)], ids=["finite", "symmetric"]
)
def test_gram_check_fails_and_later_checks_do_not(check, cell, value, home, zoo, tmp_path, monkeypatch):
    (tmp_path / "gram.csv").write_text(f",a,b,c\na,{cell},0.125\nb,0.125,1,0.125\nc,0.125,0.125,1\n")
    assert "Invalid Gram matrix in" in home.run("build", tmp_path / "gram.csv", expect_failure=True).stderr
    statuses = get_check_statuses(home)
    assert {name for name, status in statuses.items() if status != "SUCCEEDED"} == {f"gram.{check}"}
    assert statuses[f"gram.{check}"] == "FAILED"

    matrix = np.eye(12)
    matrix[0, 1] = value
    monkeypatch.setattr(InnerProductCache, "compute_totals", lambda _: InnerProducts(matrix, np.zeros((12, 12)), 78))
    home.run("build", zoo.directory, expect_failure=True)
    failed_checks = home.fetch_rows("SELECT build_id, asset, name FROM history.checks WHERE NOT passed ORDER BY 1")
    assert failed_checks == [(1, "gram", check), (2, "gram", check)]


def test_step_log_has_messages_and_progress(home, zoo, monkeypatch):
    monkeypatch.setattr("assets_pkg._utils.progress.LOG_INTERVAL_SECONDS", -1)
    home.save_settings(source=str(zoo.directory), exclude=["100% missing"])
    result = materialize(home, "adapters", "gram")
    with open_home_instance(home) as instance:
        logs = [(entry.step_key, entry.user_message) for entry in instance.all_logs(result.run_id)]
    assert ("gram", "Gram: 100%") in logs
    assert any(step == "adapters" and "100% missing" in message for step, message in logs)


def test_load_asset_value(planted_home):
    definitions = build_definitions(planted_home.directory)
    eigenvalues = planted_home.fetch_column("SELECT eigenvalue FROM pca_components ORDER BY component")
    assert definitions.load_asset_value("pca").eigenvalues.tolist() == eigenvalues
    assert definitions.load_asset_value("fa_centred_retained").name == "centred_k2"
    assert len(definitions.load_asset_value("influence")["influence"]) == 2 * 2 * 12
    assert definitions.load_asset_value("factor_names") is None
