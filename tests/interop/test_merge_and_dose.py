"""`merge`, `export`, `place` and `compare` on every kind of fine-tune, and `--target-kl`, against real PEFT."""

import copy
import json

import numpy as np
import peft
import pytest
import torch

from assets_pkg.api.home import open_home
from assets_pkg.api.merge import merge_adapters
from tests.helpers.cli import run_cli
from tests.helpers.figures import stub_figures
from tests.helpers.home import HomeClient
from tests.helpers.language_models import measure_peft_kl, save_language_model, save_lora
from tests.helpers.zoos import generate_factors, read_updates, write_adapter
from tests.interop.test_hub import hub  # noqa: F401  (a fixture)

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

TOKENS = torch.arange(40)[None]
TARGETS = {"r": 2, "target_modules": ["c_attn", "c_fc"], "task_type": "CAUSAL_LM"}
CONFIGS = {
    "dora": peft.LoraConfig(**TARGETS, use_dora=True),
    "embedding": peft.LoraConfig(r=1, target_modules=["wte", "c_attn"]),
    "head": peft.LoraConfig(**TARGETS, modules_to_save=["lm_head"]),
    "pissa": peft.LoraConfig(**TARGETS, init_lora_weights="pissa", fan_in_fan_out=True),
    "rslora": peft.LoraConfig(**TARGETS, use_rslora=True, bias="all"),
}


def read_parameters(model):
    return {name: value.detach().double() for name, value in model.named_parameters(remove_duplicate=False)}


def untie_model(model):
    model = copy.deepcopy(model)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    model.config.tie_word_embeddings = False
    return model


def perturb_parameters(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def save_fine_tunes(base, configs, directory):
    """Save an adapter per config and a full fine-tune, and return each one's change in every parameter."""
    models = {"full": perturb_parameters(copy.deepcopy(base))}
    models["full"].save_pretrained(directory / "full")
    for name, config in configs.items():
        model = perturb_parameters(peft.get_peft_model(untie_model(base), copy.deepcopy(config)))
        model.save_pretrained(directory / name, save_embedding_layers=False)
        models[name] = model.merge_and_unload()
    before = read_parameters(base)
    return {
        name: {key: value - before[key] for key, value in read_parameters(model).items()}
        for name, model in models.items()
    }


@torch.no_grad()
def assert_loads_as_best_lora(base, directory, updates, weights, rank):
    """Assert that the adapter has the logits of the truncated sum. Return the norms of both, by parameter."""
    expected_model = untie_model(base)
    norms = {}
    for key, parameter in expected_model.named_parameters():
        total = sum(weight * updates[name][key] for name, weight in weights.items())
        truncated = torch.zeros_like(total)
        if total.ndim == 2:
            u, singular_values, vt = torch.linalg.svd(total, full_matrices=False)
            truncated = u[:, :rank] * singular_values[:rank] @ vt[:rank]
        parameter += truncated
        norms[key] = (float(truncated.norm()), float(total.norm()))
    actual_model = peft.PeftModel.from_pretrained(copy.deepcopy(base), directory).eval()
    expected = expected_model(TOKENS).logits
    assert (actual_model(TOKENS).logits - expected).norm() < 1e-3 * (expected - base(TOKENS).logits).norm()
    return norms


def assert_share_matches(result, norms):
    retained_norm, norm = np.linalg.norm(list(norms.values()), axis=0)
    assert (result.norm, result.retained_norm_share) == pytest.approx((norm, retained_norm / norm), rel=1e-4)


def run_loading_lines(stdout):
    namespace = {}
    exec("\n".join(stdout.splitlines()[-2:]), namespace)
    return namespace["model"]


def measure_recorded_kl(model, directory):
    sequences = json.loads((directory / "provenance.json").read_text())["calibration"]["sequences"]
    return measure_peft_kl(model, [(item["prompt_tokens"], item["response_tokens"]) for item in sequences])


@stub_figures()
def build_home(directory, *arguments, **settings):
    home = HomeClient(directory)
    home.save_settings(draws=20, resamples=20, factors=1, **settings)
    home.run("build", *arguments)
    return home


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    """The directory that holds `base` and `zoo`; the base model, with Conv1D layers and a tied head; the updates."""
    directory = tmp_path_factory.mktemp("gpt2")
    base = save_language_model(directory / "base", "gpt2")
    return directory, base, save_fine_tunes(base, CONFIGS, directory / "zoo")


@pytest.fixture(scope="module")
def gpt2_home(gpt2):
    directory = gpt2[0]
    sources = [directory / "zoo" / name for name in ("dora", "full", "pissa", "rslora")]
    return build_home(directory / "home", *sources, "--base-model", directory / "base", metric="frobenius")


@pytest.mark.parametrize(
    ("weights", "rank", "engine"),
    [
        ({"full": 1}, None, "local"),
        ({"full": 0.5, "dora": -1, "pissa": 2, "rslora": 1}, 3, "dask"),
        ({"full": 1, "head": -2}, 5, "local"),
        ({"full": 1, "embedding": 2}, 5, "local"),
    ],
    ids=["extraction", "tied", "separate_head", "separate_embedding"],
)
def test_merge_loads_in_peft(gpt2, weights, rank, engine, tmp_path):
    directory, base, updates = gpt2
    terms = {directory / "zoo" / name: weight for name, weight in weights.items()}
    result = merge_adapters(terms, output_directory=tmp_path, rank=rank, base_model=directory / "base", engine=engine)
    norms = assert_loads_as_best_lora(base, tmp_path, updates, weights, rank or 16)
    if weights.keys().isdisjoint({"head", "embedding"}):
        del norms["lm_head.weight"]
    assert_share_matches(result, norms)
    assert "transformer.ln_f.bias" in result.omitted_norms


def test_loha_and_lokr_merge_without_base(tmp_path):
    base = save_language_model(tmp_path / "base")
    options = {"r": 2, "alpha": 3, "target_modules": ["q_proj", "down_proj"]}
    configs = {"loha": peft.LoHaConfig(**options), "lokr": peft.LoKrConfig(**options)}
    updates = save_fine_tunes(base, configs, tmp_path)
    weights = {"loha": 1, "lokr": -0.5}
    terms = {tmp_path / name: weight for name, weight in weights.items()}
    result = merge_adapters(terms, output_directory=tmp_path / "sum", rank=4)
    assert_share_matches(result, assert_loads_as_best_lora(base, tmp_path / "sum", updates, weights, 4))
    namespace = {"model": copy.deepcopy(base)}
    exec("\n".join(result.loading_lines[1:]), namespace)
    assert isinstance(namespace["model"], peft.PeftModel)


def test_export_of_dense_zoo_loads_in_peft(gpt2, gpt2_home, tmp_path):
    _, base, updates = gpt2
    result = open_home(gpt2_home.directory).export_direction("pc1", output_directory=tmp_path, rank=4, strength=-0.5)
    entries = json.loads((tmp_path / "provenance.json").read_text())["adapters"]
    norms = assert_loads_as_best_lora(
        base, tmp_path, updates, {item["adapter"]: item["coefficient"] for item in entries}, 4
    )
    del norms["lm_head.weight"]
    assert_share_matches(result, norms)
    assert result.norm == pytest.approx(0.5 * gpt2_home.fetch_value("SELECT avg(norm) FROM adapters"), rel=1e-4)


def test_place_uses_base_model_of_home(gpt2, gpt2_home, tmp_path):
    directory, _, updates = gpt2
    [projection] = open_home(gpt2_home.directory).project_adapters(directory / "zoo/head").projections
    head, dora = (torch.cat([value.ravel() for value in updates[name].values()]) for name in ("head", "dora"))
    assert projection.norm == pytest.approx(float(head.norm()), rel=1e-5)
    assert projection.neighbours["dora"] == pytest.approx(float(torch.cosine_similarity(head, dora, 0)), abs=1e-5)
    save_language_model(tmp_path / "llama")
    arguments = ["place", directory / "zoo/dora", "--base-model", tmp_path / "llama"]
    assert str(tmp_path / "llama") in gpt2_home.run(*arguments, expect_failure=True).stderr
    other_home = gpt2_home.copy_to(gpt2_home.directory.with_name("other_home"))
    assert "nearest match for 4 of 4" in gpt2_home.run("compare", other_home.directory).stdout


def test_truncated_export_has_target_kl(gpt2_home, tmp_path):
    (tmp_path / "prompts.txt").write_text("w1 w2\nw3\n")
    output = tmp_path / 'it\'s "a"\nraise SystemExit \x1b[0m'
    options = ["--target-kl", 0.1, "--reverse", "--rank", 1, "--prompts", tmp_path / "prompts.txt"]
    stdout = gpt2_home.run("export", "mean", "-o", output, *options).stdout
    assert measure_recorded_kl(run_loading_lines(stdout), output) == pytest.approx(0.1, rel=0.02)
    provenance = json.loads((output / "provenance.json").read_text())
    assert provenance["strength"] < 0
    assert len(provenance["calibration"]["sequences"]) == 2


def test_activation_metric_places_compares_and_exports(tmp_path, monkeypatch):
    base = save_language_model(tmp_path / "base")
    for seed in range(5):
        save_lora(base, tmp_path / f"zoo/a{seed}", seed, target_modules=["q_proj", "down_proj"])
    arguments = [tmp_path / "zoo", "--base-model", tmp_path / "base", "--metric", "activation"]
    home = build_home(tmp_path / "home", *arguments, activation_rank=8)
    other_home = build_home(tmp_path / "other_home", *arguments, activation_rank=2)
    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", None)

    [projection] = open_home(home.directory).project_adapters(tmp_path / "zoo/a1").projections
    expected_cosines = dict(home.fetch_rows("SELECT adapter_b, cosine FROM similarity WHERE adapter_a = 'a1'"))
    assert projection.neighbours == pytest.approx(expected_cosines, abs=1e-5)
    comparison = open_home(home.directory).compare_with(other_home.directory)
    assert comparison.cosine_correlation == pytest.approx(1)
    assert "different inputs" in " ".join(comparison.findings)
    for index, direction in enumerate(["pc2", "centred_k1/1"]):
        home.run("export", direction, "-o", tmp_path / f"export{index}")
        norm = np.linalg.norm([np.linalg.norm(update) for update in read_updates(tmp_path / f"export{index}").values()])
        assert norm == pytest.approx(home.fetch_value("SELECT avg(norm) FROM adapters"), rel=1e-5)
        [projection] = open_home(home.directory).project_adapters(tmp_path / f"export{index}").projections
        assert projection.direction_cosines[direction] == pytest.approx(1, abs=1e-4)


def test_hub_addresses_are_merged_and_placed(hub, planted_home, zoo, tmp_path):  # noqa: F811
    adapters = [write_adapter(tmp_path / f"a{seed}", generate_factors(seed)) for seed in range(2)]
    hub.push_directory("org/lora", adapters[0])
    run_cli("merge", "hf://org/lora@main:-2", adapters[1], "hf://org/lora", "-o", tmp_path / "sum")
    first, second = map(read_updates, adapters)
    for name, update in read_updates(tmp_path / "sum").items():
        assert update == pytest.approx(second[name] - first[name], abs=1e-5)
    hub.push_directory("org/member", zoo.directory / "a00")
    assert "nearest: a00 1.000" in planted_home.run("place", "hf://org/member").stdout


def test_distilgpt2_export_has_target_kl(data, tmp_path):
    home = build_home(tmp_path / "home", data / "multi_seed/high_drift/adapters", metric="frobenius")
    (tmp_path / "prompts.txt").write_text("The weather today is\nShe opened the door and\n")
    options = ["--target-kl", 0.25, "--base-model", "distilbert/distilgpt2", "--prompts", tmp_path / "prompts.txt"]
    stdout = home.run("export", "pc1", "-o", tmp_path / "export", "--rank", 8, *options).stdout
    kl = measure_recorded_kl(run_loading_lines(stdout), tmp_path / "export")
    assert kl == pytest.approx(0.25, rel=0.1)
