"""atlas.toml as editors save it, and the paths in it."""

import shutil
import tomllib

import pytest

from assets_pkg.config import collect_overrides, list_relative_path_keys, load_settings, save_settings
from assets_pkg.errors import InputError


def save_source(home_directory, source):
    """Save `source` as a build does, and return the text that was saved."""
    path = home_directory / "atlas.toml"
    save_settings(path, collect_overrides(source=source), relative_keys=list_relative_path_keys(source=source))
    return tomllib.loads(path.read_text("utf-8"))["source"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_encoded_settings_are_read_and_saved(encoding, tmp_path):
    path = tmp_path / "atlas.toml"
    path.write_text('# Größe\nnot_targets = ["Wärme"]\n', encoding, newline="\r\n")
    assert load_settings(path).not_targets == ["Wärme"]
    save_settings(path, {"factors": 3})
    assert path.read_text("utf-8") == '# Größe\nnot_targets = ["Wärme"]\nfactors = 3\n'


@pytest.mark.parametrize(
    ("line", "expected_cause"),
    [
        (r'source = "runs\new"', "backslash"),
        (r'exclude = ["sweep\run1"]', "backslash"),
        (r'source = "C:\Users\me"', "backslash"),
        ("source = “zoo”", "curly quotes"),
        ('source = "zoo”', "curly quotes"),
        ("factors\u00a0= 3", "non-breaking"),
        ("tolerance = 0,005", "decimal point"),
        ("kaiser = False", "lower case"),
    ],
)
def test_error_names_the_cause(line, expected_cause, tmp_path):
    path = tmp_path / "atlas.toml"
    path.write_text(f"seed = 1\n{line}\n", "utf-8")
    with pytest.raises(InputError, match=expected_cause):
        load_settings(path)


def test_copied_project_refers_to_its_own_source(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    assert save_source(tmp_path / "project/atlas", "adapters") == "../adapters"
    shutil.copytree(tmp_path / "project", tmp_path / "copy")
    assert load_settings(tmp_path / "copy/atlas/atlas.toml").source == str(tmp_path / "copy/adapters")


def test_absolute_path_stays_absolute_outside_the_home(tmp_path):
    assert save_source(tmp_path / "atlas", tmp_path / "adapters") == str(tmp_path / "adapters")
    assert save_source(tmp_path / "atlas", tmp_path / "atlas/adapters") == "adapters"


def test_relative_path_is_the_same_through_a_linked_home(tmp_path, monkeypatch):
    real_directory = tmp_path / "scratch/homes/one"
    real_directory.mkdir(parents=True)
    (tmp_path / "atlas").symlink_to(real_directory)
    monkeypatch.chdir(tmp_path)
    save_source(tmp_path / "atlas", "adapters")
    for directory in (tmp_path / "atlas", real_directory):
        assert load_settings(directory / "atlas.toml").source == str(tmp_path / "adapters")


def test_diffusers_file_does_not_select_its_siblings(tmp_path):
    path = tmp_path / "pytorch_lora_weights.safetensors"
    assert collect_overrides(source=path) == {"source": str(path)}
