import pytest

from assets_pkg.io.discovery import discover_adapters
from tests.helpers.cli import get_error_message, run_cli, run_gram_command
from tests.helpers.zoos import CONFIG_FILE, WEIGHTS_FILE, generate_factors, write_adapter

PATHS = [
    f"run/{WEIGHTS_FILE}",
    f"run/checkpoint-10/{WEIGHTS_FILE}",
    "run/checkpoint-10/training_args.bin",
    f"unfinished/checkpoint-10/{WEIGHTS_FILE}",
    "both/adapter_model.bin",
    f"both/{WEIGHTS_FILE}",
    "multiple/one.safetensors",
    "multiple/two.safetensors",
    "multiple/two-000004.safetensors",
    "single/style.safetensors",
    "mlx/adapters.safetensors",
    "mlx/0000100_adapters.safetensors",
    "base/model.safetensors",
    f".ipynb_checkpoints/{WEIGHTS_FILE}",
    "__MACOSX/._one.safetensors",
]


def discover_names(**options):
    return [candidate.name for candidate in discover_adapters(PATHS, "zoo", **options)]


def test_names_are_relative_paths():
    expected = ["both", "mlx", "multiple/one", "multiple/two", "run", "single", "unfinished/checkpoint-10"]
    assert discover_names() == expected


def test_final_adapter_supersedes_checkpoints():
    superseded_names = set(discover_names(include_checkpoints=True)) - set(discover_names())
    assert superseded_names == {"multiple/two-000004", "mlx/0000100_adapters", "run/checkpoint-10"}


def test_safetensors_takes_precedence_over_bin():
    assert discover_adapters(PATHS, "zoo", include=["both"])[0].weights_files == (f"both/{WEIGHTS_FILE}",)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"include": ["multiple"]}, ["multiple/one", "multiple/two"]),
        ({"include": ["*n*"], "exclude": ["un*", "*/one"]}, ["run", "single"]),
    ],
)
def test_globs_select_subset(options, expected):
    assert discover_names(**options) == expected


def test_hub_cache_unicode_names_and_symlink_loops(tmp_path):
    zoo_directory = tmp_path / "zoo"
    hub_directory = zoo_directory / "models--org--name"
    write_adapter(zoo_directory / "naïve 形容詞/with space", generate_factors(0))
    write_adapter(hub_directory / "blobs", generate_factors(1))
    (hub_directory / "snapshots/abc").mkdir(parents=True)
    for index, file_name in enumerate((WEIGHTS_FILE, CONFIG_FILE)):
        (hub_directory / "blobs" / file_name).rename(hub_directory / f"blobs/{index}")
        (hub_directory / "snapshots/abc" / file_name).symlink_to(f"../../blobs/{index}")
    (zoo_directory / "notes.txt").write_text("not an adapter")
    (hub_directory / "loop").symlink_to(zoo_directory)
    (zoo_directory / "parent").symlink_to(tmp_path)
    (zoo_directory / "self").symlink_to("self")
    names = list(run_gram_command(zoo_directory, tmp_path)["names"])
    assert names == ["models--org--name/snapshots/abc", "naïve 形容詞/with space"]


def test_empty_or_missing_directory_is_rejected(tmp_path):
    assert "contains no adapters" in get_error_message(tmp_path, tmp_path)
    assert "does not exist" in get_error_message(tmp_path / "missing", tmp_path)


def test_weights_file_source_resolves_to_its_directory(tmp_path):
    weights_path = write_adapter(tmp_path / "a", generate_factors(0)) / WEIGHTS_FILE
    assert list(run_gram_command(weights_path, tmp_path)["names"]) == ["a"]


def test_repeated_runs_and_unused_globs_warn(tmp_path):
    for name in ("a/checkpoint-5", "a/checkpoint-10", "b/checkpoint-5"):
        write_adapter(tmp_path / name, generate_factors(0))
    settings_path = tmp_path / "settings.toml"
    settings_path.write_text('exclude = ["zzz"]\ncheckpoints = true')
    stderr = run_cli("gram", tmp_path, "-o", tmp_path / "gram.npz", "--settings", settings_path).stderr
    assert "a/checkpoint-10, a/checkpoint-5 are checkpoints" in stderr
    assert "No adapter matches zzz" in stderr
