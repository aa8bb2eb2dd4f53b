"""Every weights file is either part of an adapter or ignored with a reason."""

import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from assets_pkg.io import discovery
from assets_pkg.io.discovery import classify_files, get_run_name
from tests.helpers.cli import get_error_message, run_cli, run_gram_command
from tests.helpers.zoos import CONFIG_FILE, WEIGHTS_FILE, assert_gram_matches_dense, generate_factors, write_adapter

DIFFUSERS_FILE = "pytorch_lora_weights.safetensors"


def expand_paths(text):
    """A trailing slash stands for a PEFT adapter, and a name without a suffix for a .safetensors file."""
    paths = []
    for item in text.split():
        if item.endswith("/"):
            paths += [item + WEIGHTS_FILE, item + CONFIG_FILE]
        else:
            paths.append(item if "." in item else f"{item}.safetensors")
    return paths


def classify_and_verify(text, **options):
    """Return the names and the set of reasons, after asserting that each weights file appears exactly once."""
    paths = expand_paths(text)
    candidates, ignored_files = classify_files(paths, "zoo", **options)
    used_paths = [file for candidate in candidates for file in candidate.weights_files]
    expected_paths = [path for path in paths if not path.endswith(CONFIG_FILE)]
    assert sorted(used_paths + [file.path for file in ignored_files]) == sorted(expected_paths)
    return " ".join(candidate.name for candidate in candidates), {file.reason for file in ignored_files}


@pytest.mark.parametrize(
    ("files", "expected_names"),
    [
        (f"{DIFFUSERS_FILE} a b zoo2", "a b zoo zoo2"),
        (f"ink/{DIFFUSERS_FILE} ink/ink ink/oil", "ink ink/ink ink/oil"),
        ("ink ink-20260312 ink-260312 ink-031226 ink_20260312", "ink ink-031226 ink-20260312 ink-260312 ink_20260312"),
        ("ref/ a/ group/ref/ group/b/", "a group/b group/ref ref"),
        ("run/ run-000001/", "run run-000001"),
        ("base epoch_1/a epoch_1/b", "base epoch_1/a epoch_1/b"),
        ("step1/ step2/ cot_final/", "cot_final step1 step2"),
        ("epoch_1/ final_exam/", "epoch_1 final_exam"),
        ("checkpoint-8/ checkpoint-16/", "checkpoint-16 checkpoint-8"),
        ("step1/checkpoint-8/ step2/checkpoint-8/", "step1/checkpoint-8 step2/checkpoint-8"),
    ],
)
def test_distinct_adapters_are_kept(files, expected_names):
    assert classify_and_verify(files) == (expected_names, set())


@pytest.mark.parametrize(
    ("files", "expected_reason"),
    [
        ("run/ run/epoch_0/ run/global_step_20/actor/lora_adapter/", discovery.CHECKPOINT_REASON),
        ("run/v3 run/v3-000004 run/v3-step00000500 run/v3_000000250", discovery.CHECKPOINT_REASON),
        ("run/v3_high_noise run/v3_000000250_high_noise", discovery.CHECKPOINT_REASON),
        ("run/ run/ckpt-5/ run/iter_3/ run/epoch_0_step_9/ run/checkpoint-epoch-2/", discovery.CHECKPOINT_REASON),
        ("run/last run/epoch-000001", discovery.CHECKPOINT_REASON),
        ("run/lora run/checkpoint-5/lora", discovery.CHECKPOINT_REASON),
        ("run/ run/ref/", discovery.REFERENCE_REASON),
        (f"run/{DIFFUSERS_FILE} run/pytorch_lora_weights_kohya", discovery.CONVERTED_COPY_REASON),
        (f"run/{DIFFUSERS_FILE} run/run", discovery.CONVERTED_COPY_REASON),
        ("run/ run/backup", discovery.EXTRA_FILE_REASON),
        ("run/ run/adapter_model.bin", discovery.DUPLICATE_FORMAT_REASON),
        ("run/ base/model-00001-of-00002", discovery.FULL_MODEL_REASON),
        ("run/ ink.ckpt oil.pt wash.bin", discovery.UNSUPPORTED_FORMAT_REASON),
    ],
)
def test_by_products_are_ignored_with_reason(files, expected_reason):
    assert classify_and_verify(files) == ("run", {expected_reason})


@pytest.mark.parametrize(
    ("include", "expected_names"),
    [
        (["run/checkpoint-5"], "run/checkpoint-5"),
        (["*/checkpoint-*"], "lone/checkpoint-5 run/checkpoint-5"),
        (["ink", "ink/v3-000004"], "ink/v3 ink/v3-000004"),
        (["run/ref"], "run/ref"),
        (["run", "*5"], "run"),
        (["*"], "ink lone run"),
    ],
)
def test_include_keeps_only_by_products_that_it_names(include, expected_names):
    files = "run/ run/ref/ run/checkpoint-5/ run/checkpoint-5/ref/ ink/v3 ink/v3-000004 lone/a lone/checkpoint-5/a"
    assert classify_and_verify(files, include=include)[0] == expected_names


@pytest.mark.parametrize(
    ("files", "options", "expected_names"),
    [
        ("run/checkpoint-8/ run/checkpoint-16/", {}, "run/checkpoint-16"),
        ("run/epoch_1_step_9/ run/epoch_2_step_3/", {}, "run/epoch_2_step_3"),
        ("run/checkpoint-8/ run/tmp-checkpoint-16/", {}, "run/checkpoint-8"),
        ("ink/v3-000004 ink/v3-000010", {}, "ink/v3-000010"),
        ("run/step_1/ run/step_2/ run/step_3/", {"exclude": ["*/step_3"]}, "run/step_2"),
        ("run/step_1/ run/step_2/ run/step_3/", {"include": ["run"]}, "run/step_3"),
        ("run/step_1/ run/step_2/ run/step_3/", {"include": ["run", "*/step_1"]}, "run/step_1 run/step_3"),
    ],
)
def test_latest_checkpoint_represents_run_without_final_adapter(files, options, expected_names):
    names, reasons = classify_and_verify(files, **options)
    assert names == expected_names
    assert discovery.EARLIER_CHECKPOINT_REASON in reasons


def test_checkpoints_setting_does_not_keep_reference_adapters():
    files = "run/ run/ref/ run/checkpoint-5/ run/checkpoint-5/ref/"
    assert classify_and_verify(files, include_checkpoints=True)[0] == "run run/checkpoint-5"


def test_training_state_is_not_reported():
    paths = ["training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state_0.pth"]
    assert classify_files(paths, "zoo") == ([], [])


@pytest.mark.parametrize(
    "suffix",
    ["/checkpoint-5", "/epoch_2", "/global_step_10", "/0000100_adapters", "-000004", "-step00000500", "_000000250"],
)
def test_checkpoint_has_its_run_name(suffix):
    assert get_run_name(f"styles/ink{suffix}") == "styles/ink"


def test_gram_counts_ignored_files(tmp_path):
    zoo_directory = tmp_path / "zoo"
    for seed, name in enumerate(["a", "a/ref", "b", "b/epoch_1"]):
        write_adapter(zoo_directory / name, generate_factors(seed))
    save_file({"embedding": np.ones(3)}, zoo_directory / "tokens.safetensors")
    stderr = run_cli("gram", zoo_directory, "-o", tmp_path / "gram.npz").stderr
    assert "Ignored 3 weights files" in stderr
    assert f"tokens.safetensors ({discovery.NO_LORA_REASON})" in stderr
    with np.load(tmp_path / "gram.npz") as arrays:
        assert_gram_matches_dense(arrays["G"], zoo_directory)


def test_directory_with_settings_contributes_only_user_adapters(tmp_path):
    zoo_directory = tmp_path / "zoo"
    for seed, name in enumerate(["a", "project/b", "project/cache", "home/demo/adapters/x", "home/cache/y"]):
        write_adapter(zoo_directory / name, generate_factors(seed))
    (zoo_directory / "home/store").mkdir()
    for name in ("a", "project", "home"):
        (zoo_directory / name / "atlas.toml").touch()
    assert list(run_gram_command(zoo_directory, tmp_path)["names"]) == ["a", "project/b", "project/cache"]


def test_path_that_is_not_utf8_is_rejected(tmp_path):
    name = os.fsdecode(b"caf\xe9")
    write_adapter(tmp_path / "zoo" / name / "a", generate_factors(0))
    for source in (tmp_path / "zoo", tmp_path / "zoo" / name):
        message = get_error_message(source, tmp_path)
        assert r"caf\xe9" in message
        assert "not valid UTF-8" in message
    assert "not valid UTF-8" in run_cli("demo", "--home", tmp_path / name, expect_failure=True).stderr
