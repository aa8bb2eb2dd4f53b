"""A directory with a user's files under a home's names is refused, and what remains of a home is accepted."""

import shutil

import duckdb
import lora_atlas
import pytest

from assets_pkg.errors import InputError
from assets_pkg.home import Home
from tests.helpers.file_state import read_file_state

USER_FILES = [
    "report.html",
    "catalog.duckdb",
    "store/drafts/chapter.txt",
    "cache/data.bin",
    "artifacts/model.bin",
    "dagster/dagster.yaml",
    "demo/notes.txt",
]


@pytest.mark.parametrize("has_settings", [False, True])
@pytest.mark.parametrize("name", USER_FILES)
def test_directory_with_user_files_is_refused(name, has_settings, home):
    path = home.directory / name
    path.parent.mkdir(parents=True)
    if name == "catalog.duckdb":
        with duckdb.connect(path) as connection:
            connection.execute("CREATE VIEW mine AS SELECT 42")
    else:
        path.write_text("mine")
    if has_settings:
        home.save_settings(factors=2)
    expected_state = read_file_state(home.directory)
    expected_message = f"is not a lora-atlas home, and a build would overwrite its {name.partition('/')[0]}."
    for arguments in (["demo"], ["history"]):
        assert expected_message in home.run(*arguments, expect_failure=True).stderr
    for function in (lora_atlas.open_home, lora_atlas.build_definitions):
        with pytest.raises(InputError, match=expected_message):
            function(home.directory)
    assert read_file_state(home.directory) == expected_state


def test_file_written_after_opening_is_refused(tmp_path):
    home = Home.resolve(tmp_path)
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match="not a lora-atlas home"):
        home.create()


def test_directory_with_settings_and_other_names_is_accepted(tmp_path):
    (tmp_path / "atlas.toml").write_text("factors = 2")
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "cache").mkdir()
    assert Home.resolve(tmp_path).directory == tmp_path


@pytest.mark.parametrize("names", [["atlas.toml"], ["store", "dagster"], ["store", "catalog.duckdb"]])
def test_home_with_deleted_entries_is_accepted(names, built_home):
    for name in names:
        path = built_home.directory / name
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert Home.resolve(built_home.directory).directory == built_home.directory


def test_copied_catalog_alone_is_readable(planted_home, home):
    home.directory.mkdir()
    shutil.copyfile(planted_home.directory / "catalog.duckdb", home.directory / "catalog.duckdb")
    expected_state = read_file_state(home.directory)
    assert "success" in home.run("history").stdout
    assert read_file_state(home.directory) == expected_state
