import re
import tomllib

import pytest

from assets_pkg.io.adapter import AdapterLayout
from assets_pkg.io.base_model import find_base_model_mismatch

SNAPSHOTS = "/hub/models--org--base/snapshots"


def find_mismatch(models, same_base_models=()):
    """Compare models written as `name`, `name@revision` or `name#hash_digit`."""
    names_by_layout = {}
    for index, model in enumerate(models):
        versioned_name, _, hash_digit = model.partition("#")
        name, _, revision = versioned_name.partition("@")
        hashes = {"sha256": hash_digit * 64} if hash_digit else {}
        layout = AdapterLayout("peft", {}, name, base_model_revision=revision, base_model_hashes=hashes)
        names_by_layout[layout] = [f"a{index}"]
    return find_base_model_mismatch(names_by_layout, same_base_models)


@pytest.mark.parametrize(
    "models",
    [
        ["org/base", "org/base@main", f"{SNAPSHOTS}/0a1b2c3d", "/data/models/Base/", "./base", "/x/y/base", ""],
        ["org/base@0a1b2c3", f"{SNAPSHOTS}/0a1b2c3d", "/data/base"],
        ["Qwen/Qwen2.5-7B", "/root/.cache/modelscope/hub/models/Qwen/Qwen2___5-7B"],
        ["/gpfs/u1/Llama-3-8B", "/lustre/u2/llama-3-8b"],
        ["/gpfs/u1/bert-base-uncased", "/lustre/u2/bert-base-uncased"],
        ["gpt2", "/home/alice/gpt2", "/home/bob/models/gpt2", r"D:\models\gpt2", "/gpfs/team/gpt2"],
        ["/home/alice/runs/llama/sft-merged", "runs/llama/sft-merged", "/scratch/runs/llama/sft-merged"],
        ["/gpfs/u1/phi-2", "/lustre/u2/phi-2"],
        ["/gpfs/u1/FLUX.1-dev", "/lustre/u2/FLUX.1-dev"],
        ["Qwen/Qwen3-8B", "pretrained_models/Qwen3-8B", "ckpts/Qwen3-8B"],
        ["merged", "./merged/"],
        ["sdxl#1", "renamed#1", "sdxl", "#1"],
    ],
)
def test_spellings_of_one_model_match(models):
    assert find_mismatch(models) is None


@pytest.mark.parametrize(
    "models",
    [
        ["/runs/llama/sft-merged", "/runs/mistral/sft-merged"],
        ["/runs/llama/sft-merged", "/runs/mistral/sft-merged", "org/sft-merged"],
        ["/home/ann/merged", "/home/bob/merged"],
        ["/data/merged", "/scratch/merged"],
        ["llama/sft-merged", "/runs/mistral/sft-merged"],
        ["/runs/llama/policy-v2", "/runs/mistral/policy-v2"],
        ["/runs/llama/policy", "/runs/mistral/policy"],
        ["/runs/llama/7b", "/runs/mistral/7b"],
        ["/runs/a/llama-7b-sft", "/runs/b/llama-7b-sft"],
        ["/runs/llama/final", "/data/final"],
        ["org/base@step1000", "org/base@step10000"],
        ["org/base", "org/base@v2"],
        ["gpt2", "gpt2@v2"],
        ["org/base", f"{SNAPSHOTS}/0a1b2c3d", f"{SNAPSHOTS}/4e5f6a7b"],
        ["model#1", "model#2", "model"],
        ["#1", "#2"],
        [r"C:\runs\a\final", r"C:\runs\b\final"],
    ],
)
def test_different_models_are_rejected_until_suggested_setting_is_used(models):
    setting = re.search(r"`(same_base_models = .*)`", find_mismatch(models))[1]
    assert find_mismatch(models, tomllib.loads(setting)["same_base_models"]) is None


def test_declared_name_covers_only_one_version():
    assert find_mismatch(["a#1", "b#2"], ["a", "b"]) is None
    assert find_mismatch(["/data/base", "mirror/4bit"], ["org/base", "mirror/4bit"]) is None
    assert find_mismatch(["a#1", "a#3", "b#2"], ["a", "b"])
    assert find_mismatch(["org/base@v1", "org/base@v2", "mirror/4bit"], ["org/base", "mirror/4bit"])
