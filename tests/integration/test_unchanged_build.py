"""A build is skipped if nothing has changed, and only then."""

import shutil
import subprocess
import sys
from unittest import mock

import pytest

from assets_pkg.api.home import open_home
from assets_pkg.assets.execution import build_stamp
from assets_pkg.assets.execution.build_stamp import compute_input_digest, is_up_to_date, write_stamp
from assets_pkg.assets.execution.fingerprints import compute_fingerprints
from assets_pkg.config import load_settings
from assets_pkg.home import Home
from catalog.publishing import Catalog
from resources.engines import hub
from resources.engines.local import LocalEngine
from tests.helpers.zoos import WEIGHTS_FILE

pytestmark = pytest.mark.slow

BUILD_SCRIPT = """
import sys, lora_atlas
result = lora_atlas.open_home(sys.argv[1]).run_build()
print(result.build_id, result.is_new, *{"dagster", "matplotlib", "scipy"} & set(sys.modules))
"""


def check_up_to_date(client):
    home = Home(client.directory)
    return is_up_to_date(home, load_settings(home.settings_path))


def stamp_home(client):
    """Write the stamp as a successful run does, without the time of one."""
    home = Home(client.directory)
    settings = load_settings(home.settings_path)
    engine = LocalEngine()
    write_stamp(home, compute_input_digest(engine, settings, compute_fingerprints(engine, settings)))
    assert check_up_to_date(client)


def append_byte(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as stream:
        stream.write(b" ")


def test_unchanged_build_is_skipped_unless_forced(built_home):
    findings = built_home.run("build").stdout.splitlines()
    lines = built_home.run("build", "--reference-n", 1528).stdout.splitlines()
    [changed_line] = [line for line, expected_line in zip(lines, findings, strict=True) if line != expected_line]
    assert changed_line.startswith("Nothing has changed since build 2, so no new build was recorded.")
    assert "reference_n = 1528" in (built_home.directory / "atlas.toml").read_text()
    output = subprocess.check_output([sys.executable, "-c", BUILD_SCRIPT, built_home.directory], text=True)
    assert output.split() == ["2", "False"]
    assert built_home.fetch_value("SELECT count(*) FROM builds") == 2
    assert "Build 3: 0 new results" in built_home.run("build", "--force").stdout
    assert not open_home(built_home.directory).run_build().is_new


def test_changed_input_invalidates_stamp(built_home, zoo, tmp_path, monkeypatch):
    base_directory = tmp_path / "base"
    append_byte(base_directory / "model.safetensors")
    append_byte(zoo.directory / "full" / "model.safetensors")
    built_home.save_settings(base_model=str(base_directory), metric="activation", exclude=["a05"])
    for path in (
        zoo.directory / "a03" / WEIGHTS_FILE,
        zoo.directory / "a03" / "adapter_config.json",
        zoo.directory / "a03" / "checkpoint-10" / WEIGHTS_FILE,
        zoo.directory / "a05" / WEIGHTS_FILE,  # excluded
        zoo.directory / "a03" / "adapter_model.bin",  # ignored
        zoo.directory / "new" / WEIGHTS_FILE,
        zoo.directory / "full" / "config.json",
        zoo.labels_path,
        base_directory / "model.safetensors",
        base_directory / "merges.txt",
    ):
        stamp_home(built_home)
        append_byte(path)
        assert not check_up_to_date(built_home), path
    for apply_change in (
        lambda: shutil.rmtree(zoo.directory / "a04"),
        lambda: built_home.save_settings(seed=1),
        lambda: monkeypatch.setattr(build_stamp, "CODE_DIGEST", "upgraded"),
    ):
        stamp_home(built_home)
        apply_change()
        assert not check_up_to_date(built_home)


def test_new_commit_of_base_model_invalidates_stamp(built_home, monkeypatch):
    commits = ["a" * 40]
    monkeypatch.setattr(hub, "_resolve_commit", lambda address: commits[-1])
    monkeypatch.setattr(hub, "_list_snapshot", lambda address, commit: mock.Mock(commit=commit))
    built_home.save_settings(base_model="org/model")
    stamp_home(built_home)
    commits.append("b" * 40)
    assert not check_up_to_date(built_home)


def test_changed_home_invalidates_stamp(built_home):
    directory = built_home.directory

    def publish_draft():  # as every run does, whatever its settings and status
        with Catalog(directory).open_draft():
            pass

    for apply_change in (
        publish_draft,
        lambda: append_byte(directory / "store/running_2026.json"),
        (directory / "report.html").unlink,
        lambda: append_byte(directory / "report.html"),
        lambda: append_byte(directory / "catalog.duckdb.wal"),
        (directory / "catalog.duckdb").unlink,
        lambda: append_byte(next(directory.glob("artifacts/pca/*/value.npz"))),
        lambda: shutil.rmtree(directory / "artifacts/gram"),
        lambda: shutil.rmtree(directory / "dagster"),
        lambda: (directory / "store" / build_stamp.STAMP_FILE).write_bytes(b"\xff"),
    ):
        stamp_home(built_home)
        apply_change()
        assert not check_up_to_date(built_home)


@pytest.mark.parametrize("option", ["--label-column", "--replicate-column"])
def test_column_without_labels_is_rejected(home, zoo, option):
    stderr = home.run("build", zoo.directory, option, "family", expect_failure=True).stderr
    assert "'family' names a column of the labels, but no labels file is set" in stderr
    assert not home.directory.exists()
