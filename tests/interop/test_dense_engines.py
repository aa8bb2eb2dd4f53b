"""Full fine-tunes beside a LoRA on Dask, on the fake Modal server and on torch, with the base model's files checked."""

import numpy as np
from safetensors.numpy import load_file

from assets_pkg.compute import tasks
from tests.benchmarks.dense import write_full_fine_tunes
from tests.helpers.cli import run_cli, run_gram_command
from tests.helpers.fake_modal_server import FakeModalServer
from tests.helpers.zoos import compute_cosine_error, flatten_updates, generate_factors, read_updates, write_adapter
from tests.interop.test_modal import overwrite_last_weight, run_modal_command

LORA_MODULE = "transformer.h.0.attn.c_attn"
SIZES = {"model_count": 2, "width": 8, "layer_count": 1, "vocabulary_size": 40}


def write_mixed_models(directory):
    """Write `base` and `zoo`, and return the zoo's Gram."""
    write_full_fine_tunes(directory, **SIZES)
    base, *models = (load_file(directory / name / "model.safetensors") for name in ("base", "zoo/00", "zoo/01"))
    updates = [{name: model[name].astype(float) - base[name] for name in base} for model in models]
    factors = generate_factors(0, shapes={LORA_MODULE: (8, 24)})
    lora_directory = write_adapter(directory / "zoo/lora", factors, fan_in_fan_out=True, base_model_name_or_path=None)
    vectors = flatten_updates([*updates, {f"{LORA_MODULE}.weight": read_updates(lora_directory)[LORA_MODULE].T}])
    return vectors @ vectors.T


def test_dask_matches_dense(tmp_path):
    expected = write_mixed_models(tmp_path)
    (tmp_path / "settings.toml").write_text('engine = "dask"\n[dask]\nworkers = 1')
    options = ("--base-model", tmp_path / "base", "--settings", tmp_path / "settings.toml")
    assert compute_cosine_error(run_gram_command(tmp_path / "zoo", tmp_path, *options)["G"], expected) < 1e-6


def test_modal_reads_and_verifies_the_base_on_a_volume(tmp_path):
    with FakeModalServer(tmp_path / "modal") as server:
        directory = server.volumes_directory / "models"
        expected = write_mixed_models(directory)
        arguments = ("gram", "modal://models/zoo", "-o", tmp_path / "gram.npz", "--base-model")
        run_modal_command(server, *arguments, "modal://models/base")
        with np.load(tmp_path / "gram.npz") as arrays:
            assert compute_cosine_error(arrays["G"], expected) < 1e-6
        assert "modal volume put" in run_modal_command(server, *arguments, directory / "base", expect_failure=True)
        server.before_mount = lambda: overwrite_last_weight(directory / "base/model.safetensors")
        output = run_modal_command(server, *arguments, "modal://models/base", expect_failure=True)
        assert "model.safetensors in modal://models/base changed while being read" in output


def test_base_that_changes_during_a_local_pass_is_reported(tmp_path, monkeypatch):
    write_mixed_models(tmp_path)
    compute_shard_products = tasks.compute_shard_products

    def overwrite_base_and_compute(shard, **options):
        overwrite_last_weight(tmp_path / "base/model.safetensors")
        return compute_shard_products(shard, **options)

    monkeypatch.setattr(tasks, "compute_shard_products", overwrite_base_and_compute)
    arguments = ("gram", tmp_path / "zoo", "-o", tmp_path / "gram.npz", "--base-model", tmp_path / "base")
    assert f"model.safetensors in {tmp_path / 'base'} changed" in run_cli(*arguments, expect_failure=True).stderr
