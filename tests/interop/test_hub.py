"""Hub sources and base models, with the real client against a fake server on loopback."""

import shutil
import subprocess
import time
from types import SimpleNamespace

import httpx2
import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants
from huggingface_hub.utils._http import default_client_factory
from safetensors.numpy import save_file

from assets_pkg.api.gram import compute_gram
from assets_pkg.assets.execution import hub_polling
from assets_pkg.compute import sources
from assets_pkg.io.base_model_location import resolve_base_model
from tests.helpers.cli import get_error_message, run_cli, run_gram_command
from tests.helpers.dagster_runs import SensorClient
from tests.helpers.fake_hub_server import FakeHubServer
from tests.helpers.paths import PROGRAM
from tests.helpers.zoos import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    assert_gram_matches_dense,
    compute_cosine_error,
    generate_factors,
    write_adapter,
    write_mixed_zoo,
)

MARKER_TOKEN = "hf_MarkerTokenThatMustNotLeak"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The server, for this process and its children. The client reads its variables when it is imported."""
    server = FakeHubServer()
    hub_home = tmp_path / "hub_home"
    variables = {"HF_HOME": str(hub_home), "HF_HUB_CACHE": str(hub_home / "hub")}
    for name, value in {**variables, "HF_ENDPOINT": server.url, "HF_TOKEN": MARKER_TOKEN, "NO_PROXY": "*"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)  # more than a socket accepts
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in {**variables, "ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template}.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)

    def assert_loopback(request):
        assert str(request.url).startswith(server.url)

    def create_client():
        client = default_client_factory()
        client.event_hooks["request"].insert(0, assert_loopback)
        return client

    huggingface_hub.set_client_factory(create_client)
    yield server
    huggingface_hub.set_client_factory(default_client_factory)
    server.stop()


def write_model(directory, weight):
    directory.mkdir(parents=True)
    save_file({"model.layers.0.q.weight": weight.astype(np.float32)}, directory / "model.safetensors")
    (directory / "config.json").write_text("{}")


def test_only_selected_adapters_are_downloaded(hub, tmp_path):
    zoo = write_mixed_zoo(tmp_path / "repository/sweep", 3)
    write_adapter(zoo / "a0/checkpoint-10", generate_factors(9))
    (zoo / "a0/optimizer.pt").write_bytes(b"state")
    write_model(zoo / "merged", np.ones((10, 12)))
    hub.push_directory("org/zoo", zoo.parent)
    (tmp_path / "settings.toml").write_text('exclude = ["a2"]')
    output_path = tmp_path / "gram.npz"
    result = run_cli("gram", "hf://org/zoo/sweep", "-o", output_path, "--settings", tmp_path / "settings.toml")
    assert sorted(hub.downloads) == [
        f"sweep/a{index}/{file}" for index in (0, 1) for file in (CONFIG_FILE, WEIGHTS_FILE)
    ]
    assert result.stderr.startswith("Downloading ")
    assert hub.requests.count("tree") == 1
    shutil.rmtree(zoo / "a2")
    assert_gram_matches_dense(np.load(output_path)["G"], zoo)


def test_model_with_non_standard_name_is_not_downloaded(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MIN_INSPECTED_BYTES", 0)
    directory = write_adapter(tmp_path / "repository/style", generate_factors(0))
    (directory / WEIGHTS_FILE).rename(directory / "style.safetensors")
    save_file({"layers.0.weight": np.ones((2, 2), np.float32)}, directory.parent / "consolidated.safetensors")
    hub.push_directory("org/zoo", directory.parent)
    assert compute_gram("hf://org/zoo").names == ("style",)
    assert sorted(hub.downloads) == [f"style/{CONFIG_FILE}", "style/style.safetensors"]


def test_names_contain_no_commit(hub, tmp_path):
    hub.push_directory("alice/lora", write_adapter(tmp_path / "first", generate_factors(0)))
    hub.push_directory("alice/lora", write_adapter(tmp_path / "second", generate_factors(1)), "runs/v2")
    commit = hub.push_directory("bob/lora", tmp_path / "first")
    for source in ("hf://bob/lora", f"hf://bob/lora@{commit}", f"hf://bob/lora/{WEIGHTS_FILE}"):
        assert compute_gram(source).names == ("lora",)
    gram = compute_gram(["hf://alice/lora", f"hf://bob/lora@{commit}", tmp_path / "second"])
    assert gram.names == ("alice/lora", "bob/lora", "second")
    gram = compute_gram(["hf://alice/lora", "hf://alice/lora@runs%2Fv2"])
    assert gram.names == ("lora@main", "lora@runs-v2")
    assert abs(gram.matrix[0, 1]) < gram.matrix[0, 0] / 2


@pytest.mark.parametrize(
    ("source", "status", "expected"),
    [
        ("hf://org/missing", None, "no model repository org/missing"),
        ("hf://org/zoo@v9", None, "no revision 'v9'"),
        (f"hf://org/zoo@{'0' * 40}", None, "no revision '0000"),
        ("hf://org/zoo/a9", None, "no path 'a9' at revision 'main'. Its top level has: a0, a1."),
        ("hf://org/gated", None, "is gated"),
        ("hf://org/zoo", 403, "refused access (HTTP 403)"),
        ("hf://org/zoo", 503, "unreachable (HTTP 503)"),
        ("hf://org", None, "Expected hf://ORG/REPO"),
        (f"hf://user:{MARKER_TOKEN}@org/zoo", None, "Expected hf://ORG/REPO"),
        ("hf://org/model", None, "--base-model"),
    ],
)
def test_error_messages(hub, tmp_path, capfd, source, status, expected):
    for name in ("org/zoo", "org/gated"):
        hub.push_directory(name, write_mixed_zoo(tmp_path / "zoo", 2))
    write_model(tmp_path / "model", np.ones((10, 12)))
    hub.push_directory("org/model", tmp_path / "model")
    hub.repositories["org/gated"].is_gated = True
    hub.failure_status = status
    message = run_cli("gram", source, "-o", tmp_path / "gram.npz", expect_failure=True).stderr
    assert expected in message
    assert "Marker" not in message + "".join(capfd.readouterr())
    assert not hub.downloads


def test_invalid_token_is_not_printed(hub, tmp_path, monkeypatch):
    hub.push_directory("org/zoo", write_mixed_zoo(tmp_path / "zoo", 2))
    monkeypatch.setenv("HF_TOKEN", f"{MARKER_TOKEN}\x0b{MARKER_TOKEN}")  # the HTTP library's error quotes the header
    arguments = [PROGRAM, "gram", "hf://org/zoo", "-o", tmp_path / "gram.npz"]
    process = subprocess.run(arguments, capture_output=True, text=True, timeout=100)
    assert "token has an invalid character" in process.stderr
    assert "Marker" not in process.stdout + process.stderr


def test_cached_zoo_is_read_offline(hub, tmp_path):
    zoo = write_mixed_zoo(tmp_path / "zoo", 2)
    commit = hub.push_directory("org/zoo", zoo)
    run_gram_command("hf://org/zoo", tmp_path)
    hub.stop()
    result = run_cli("gram", "hf://org/zoo", "-o", tmp_path / "offline.npz")
    assert f"read from the cache, at commit {commit[:12]}" in result.stderr
    assert_gram_matches_dense(np.load(tmp_path / "offline.npz")["G"], zoo)
    assert f"unreachable ({httpx2.ConnectError.__name__})" in get_error_message("hf://org/other", tmp_path)


def test_base_model_and_full_fine_tunes(hub, tmp_path):
    base_weight, *updates = np.random.default_rng(0).standard_normal((3, 10, 12))
    write_model(tmp_path / "base", base_weight)
    for name in ("tokenizer.json", "pytorch_model.bin", "model.fp16.safetensors", "README.md"):
        (tmp_path / "base" / name).write_text(name)
    hub.push_directory("org/base", tmp_path / "base", "v1")
    assert resolve_base_model("org/base@v1").is_dir()
    assert sorted(hub.downloads) == ["config.json", "model.safetensors", "tokenizer.json"]
    write_model(tmp_path / "zoo/base", base_weight)
    for index, update in enumerate(updates):
        write_model(tmp_path / f"zoo/tuned{index}", base_weight + update)
    hub.push_directory("org/zoo", tmp_path / "zoo")
    vectors = np.reshape(updates, (2, -1))
    for options in ({"base_model": "hf://org/zoo/base"}, {"base_model": "org/base@v1", "exclude": ["base"]}):
        gram = compute_gram("hf://org/zoo", **options)
        assert gram.names == ("tuned0", "tuned1")
        assert compute_cosine_error(gram.matrix, vectors @ vectors.T) < 1e-5


def test_home_follows_the_revision(hub, home, zoo, tmp_path, monkeypatch, blank_figures):
    first_commit = hub.push_directory("org/zoo", zoo.directory)
    home.directory.mkdir()
    home.save_settings(settle_seconds=0, draws=20, resamples=20)
    outputs = [home.run("build", "hf://org/zoo").stderr]
    assert home.fetch_rows("SELECT source, commit_hash FROM hub_sources") == [("hf://org/zoo", first_commit)]
    assert f"hf://org/zoo at commit {first_commit}" in home.run("lineage", "pca").stdout

    zoo.write_adapter("a03", seed=1)
    second_commit = hub.push_directory("org/zoo", zoo.directory)
    hub.requests.clear()
    hub.downloads.clear()
    sensor = SensorClient(home)
    assert "Nothing has changed" in sensor.get_skip_reason()
    assert not hub.requests
    poll_time = time.time() + hub_polling.HUB_POLL_INTERVAL_SECONDS
    monkeypatch.setattr(hub_polling, "time", SimpleNamespace(time=lambda: poll_time))
    assert sensor.get_skip_reason() is None
    assert hub.requests == ["revision", "tree"]

    # These read the zoo at the build's commit, although the branch has moved.
    home.run("export", "pc1", "-o", tmp_path / "export")
    assert not hub.downloads
    assert "a05" in home.run("place", "hf://org/zoo/a05").stdout
    run_cli("merge", "hf://org/zoo/a03:0.5", "hf://org/zoo/a04", "-o", tmp_path / "merged")
    outputs.append(home.run("build").stderr)
    assert hub.downloads == [f"a03/{WEIGHTS_FILE}"]
    assert home.fetch_metric("pairs_computed", "gram") == 12
    assert home.fetch_value("SELECT commit_hash FROM hub_sources") == second_commit
    assert_gram_matches_dense(home.fetch_gram(), zoo.directory)
    assert "Nothing has changed" in sensor.get_skip_reason()

    hub.failure_status = 403
    outputs.append(home.run("build", expect_failure=True).stderr)
    assert "HTTP 403" in outputs[-1]
    assert f"Bearer {MARKER_TOKEN}" in hub.authorizations
    assert "Marker" not in "".join(outputs)
    assert "Marker" not in str(home.fetch_rows("SELECT * FROM builds"))
    paths = [path for path in home.directory.rglob("*") if path.is_file()]
    assert not [path for path in paths if MARKER_TOKEN.encode() in path.read_bytes()]
