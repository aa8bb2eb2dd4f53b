"""Steering, checked against real PEFT on small random models, and its effect on distilgpt2."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from peft import PeftModel

from assets_pkg.api.home import open_home
from assets_pkg.errors import InputError
from assets_pkg.home import Home
from assets_pkg.kernels.merge import LowRankFactors
from assets_pkg.model import dose
from assets_pkg.model.dose import DoseMeter, calibrate_strength
from assets_pkg.model.loading import load_language_model
from assets_pkg.model.prompts import DEFAULT_PROMPTS
from assets_pkg.model.sampling import encode_prompts, sample_responses
from assets_pkg.model.updates import ModelUpdate
from assets_pkg.operations.build_adapters import open_current_build
from assets_pkg.operations.direction_space import load_direction_space
from assets_pkg.operations.steer import draw_control
from tests.helpers.home import HomeClient
from tests.helpers.language_models import DIMENSIONS, measure_peft_kl, save_language_model, save_lora, save_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

PROMPTS = ["w1", "w2 w3 <script>alert(1)</script> w5 w6", "w7 w8"]
TARGETS = {"target_modules": ["q_proj", "down_proj"]}
CONTRAST = "contrast/kind/a/b"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    directory = tmp_path_factory.mktemp("base")
    return directory, save_language_model(directory)


@pytest.fixture(scope="module")
def language_model(base):
    return load_language_model(str(base[0]))


@pytest.fixture(scope="module")
def steered_home(base, tmp_path_factory):
    directory = tmp_path_factory.mktemp("steered")
    for index in range(6):
        save_lora(base[1], directory / f"zoo/a{index}", index, **TARGETS)
    (directory / "labels.csv").write_text("adapter,kind\n" + "".join(f"a{i},{'abc'[i // 2]}\n" for i in range(6)))
    (directory / "prompts.txt").write_text("\n".join(PROMPTS))
    home = HomeClient(directory / "home")
    home.run("build", directory / "zoo", "--labels", directory / "labels.csv")
    options = ["--base-model", base[0], "--prompts", directory / "prompts.txt"]
    home.run("steer", CONTRAST, *options, "--max-tokens", "50")
    home.run("steer", "mean", *options, "--max-tokens", "5", "--strengths", "-1,2")
    home.run("steer", "group/kind/a", *options, "--max-tokens", "5", "--strengths", "1")
    return home


def read_peft_factors(peft_model):
    factors = {}
    for name, layer in peft_model.base_model.model.named_modules():
        if hasattr(layer, "scaling") and hasattr(layer, "lora_A"):
            if layer.lora_A:
                lora_a, lora_b = layer.lora_A.default.weight, layer.lora_B.default.weight
            else:
                lora_a, lora_b = layer.lora_embedding_A.default, layer.lora_embedding_B.default
            parameter_name = getattr(layer, "parameter_name", "")
            factors[f"{name.replace('.base_layer', '')}.{parameter_name}".rstrip(".")] = LowRankFactors(
                lora_a.detach().numpy(), layer.scaling["default"] * lora_b.detach().numpy()
            )
    return factors


def create_factors(name="model.layers.0.mlp.down_proj", shape=(16, 24)):
    rng = np.random.default_rng(0)
    return {name: LowRankFactors(rng.normal(size=(2, shape[1])), rng.normal(size=(shape[0], 2)))}


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "wpe"]}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head", "v_proj"], "use_rslora": True}),
        ("gemma", {"target_modules": ["embed_tokens", "q_proj"]}),
        ("moe", {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
)
def test_update_and_kl_match_peft(model_type, config, tmp_path, monkeypatch):
    model = save_language_model(tmp_path, model_type)
    peft_model = save_lora(model, tmp_path / "adapter", 1, **config)
    language_model = load_language_model(str(tmp_path))
    halved = {name: LowRankFactors(f.lora_a, -f.lora_b / 2) for name, f in read_peft_factors(peft_model).items()}
    update = ModelUpdate(language_model, halved)
    tokens = torch.arange(1, 30)[None]
    with torch.no_grad():
        with update.apply_strength(-2):
            torch.testing.assert_close(
                language_model.model(tokens).logits, peft_model(tokens).logits, atol=2e-4, rtol=0
            )
        assert torch.equal(language_model.model(tokens).logits, model(tokens).logits)

    samples = sample_responses(language_model, encode_prompts(language_model, PROMPTS, 20), 20)
    expected = measure_peft_kl(peft_model, [sample[:2] for sample in samples])
    assert expected > 1e-3
    assert DoseMeter(language_model, samples).measure_kl(update, -2) == pytest.approx(expected, rel=1e-3)
    monkeypatch.setattr(dose, "MAX_BATCH_LOGIT_COUNT", 1)
    monkeypatch.setattr(dose, "MAX_CACHED_LOGIT_COUNT", 0)
    assert DoseMeter(language_model, samples).measure_kl(update, -2) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("sign", [-1, 1])
def test_calibration_is_reproduced_by_peft(base, language_model, sign, tmp_path):
    peft_model = save_lora(base[1], tmp_path, 0, **TARGETS)
    calibration = calibrate_strength(language_model, read_peft_factors(peft_model), 0.25, sign)
    assert calibration.strength * sign > 0
    for name, parameter in peft_model.named_parameters():
        if "lora_B" in name:
            parameter.data *= calibration.strength
    sequences = [(item["prompt_tokens"], item["response_tokens"]) for item in calibration.describe_text()["sequences"]]
    assert measure_peft_kl(peft_model, sequences) == pytest.approx(0.25, rel=0.02)


def test_unreachable_dose_is_reported(language_model):
    with pytest.raises(InputError, match="A KL of 500 nats per token is unreachable at negative strengths"):
        calibrate_strength(language_model, create_factors(), 500, -1)


def test_sampling_follows_the_model_and_ignores_its_generation_config(base, tmp_path):
    directory = shutil.copytree(base[0], tmp_path / "base")
    transformers.GenerationConfig(do_sample=True, top_k=1, repetition_penalty=9.0).save_pretrained(directory)
    language_model = load_language_model(str(directory))
    prompts = [[5, 6], [7, 8, 9, 10, 11]] * 1000
    samples = sample_responses(language_model, prompts, 1)
    frequencies = np.bincount([sample.response_tokens[0] for sample in samples[::2]], minlength=40) / 1000
    expected = base[1](torch.tensor([[5, 6]])).logits[0, -1].softmax(0).detach().numpy()
    assert np.all(np.abs(frequencies - expected) < 4 * np.sqrt(expected / 1000) + 1e-3)
    assert all(sample.is_cut_off == (sample.response_tokens != [0]) for sample in samples)
    first, repeated, other = (sample_responses(language_model, prompts[:4], 9, seed=seed) for seed in (0, 0, 1))
    assert first == repeated != other


def test_chat_template_is_applied(tmp_path):
    template = "{{ messages[0].role }} {{ messages[0].content }}{{ ' assistant' if add_generation_prompt }}"
    save_language_model(tmp_path, chat_template=template)
    assert encode_prompts(load_language_model(str(tmp_path)), ["w0 w1"], 5) == [[2, 5, 6, 3]]


def test_long_prompt_is_rejected(language_model):
    with pytest.raises(InputError, match=r"Prompt 2 has 2,040 tokens .* at most 2,048"):
        encode_prompts(language_model, ["w1", "w1 " * 2040], 9)


@pytest.mark.parametrize(
    ("factors", "message"),
    [
        (create_factors("transformer.h.0.attn.c_attn"), "lacks 1 of the adapters' 1 module: transformer.h.0"),
        (create_factors(shape=(16, 32)), r"of shape \(16, 24\); expected .* \(16, 32\)"),
        (create_factors("model.norm"), "is a LlamaRMSNorm"),
    ],
)
def test_mismatched_modules_are_rejected(language_model, factors, message):
    with pytest.raises(InputError, match=message):
        ModelUpdate(language_model, factors)


def test_other_spellings_of_a_module_are_found(language_model):
    for name in ("layers.0.mlp.down_proj", "model.language_model.layers.0.mlp.down_proj"):
        ModelUpdate(language_model, create_factors(name))


@pytest.mark.parametrize("config", [transformers.BertConfig(), transformers.T5Config(), transformers.ViTConfig()])
def test_other_kinds_of_model_are_rejected(config, tmp_path):
    config.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=f"model_type='{config.model_type}'; expected a causal language model"):
        load_language_model(str(tmp_path))


def test_incomplete_models_are_rejected(tmp_path):
    transformers.LlamaModel(transformers.LlamaConfig(**DIMENSIONS, intermediate_size=8)).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="tokenizer"):
        load_language_model(str(tmp_path))
    save_tokenizer(tmp_path)
    with pytest.raises(InputError, match=r"lacks 1 tensor .*: lm_head.weight"):
        load_language_model(str(tmp_path))
    (tmp_path / "model.safetensors").write_bytes(b"truncated")
    with pytest.raises(InputError, match="Cannot load the weights"):
        load_language_model(str(tmp_path))


def test_model_code_is_not_run(base, tmp_path):
    directory = shutil.copytree(base[0], tmp_path / "base")
    (directory / "custom.py").write_text(f"open({str(tmp_path / 'marker')!r}, 'w')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    config = json.loads((directory / "config.json").read_text()) | {"auto_map": auto_map}
    (directory / "config.json").write_text(json.dumps(config))
    load_language_model(str(directory))
    (directory / "config.json").write_text(json.dumps(config | {"model_type": "custom"}))
    with pytest.raises(InputError, match="needs its own Python code"):
        load_language_model(str(directory))
    assert not (tmp_path / "marker").exists()


def test_default_doses_and_controls_are_calibrated(steered_home):
    query = "SELECT dose, is_control, strength, kl_per_token FROM steering WHERE direction = ?"
    rows = {(row[0], row[1]): row[2:] for row in steered_home.fetch_rows(query, CONTRAST)}
    assert rows.pop((0, False)) == (0, 0)
    assert len(rows) == 12
    for (number, is_control), (strength, kl) in rows.items():
        expected = rows[number, False][1] if is_control else [0.05, 0.25, 1][abs(number) - 1]
        assert kl == pytest.approx(expected, rel=0.02)
        assert strength * number > 0


def test_recorded_dose_matches_the_export_in_peft(base, steered_home, tmp_path):
    query = "SELECT strength, kl_per_token FROM steering WHERE direction = ? AND dose = -2 AND NOT is_control"
    [(strength, kl)] = steered_home.fetch_rows(query, CONTRAST)
    steered_home.run("export", CONTRAST, "--strength", strength, "-o", tmp_path / "export")
    query = "SELECT prompt_tokens, response_tokens[:32] FROM steering_transcripts WHERE direction = ? AND dose = 0"
    peft_model = PeftModel.from_pretrained(copy.deepcopy(base[1]), tmp_path / "export")
    assert measure_peft_kl(peft_model, steered_home.fetch_rows(query, CONTRAST)) == pytest.approx(kl, rel=1e-3)


def test_shares_summarize_the_transcripts(steered_home):
    query = """
        SELECT any_value(cut_off_share), avg((len(response_tokens) = max_tokens AND response_tokens[-1] <> 0)::INT)
        FROM steering JOIN steering_transcripts USING (direction, dose, is_control)
        GROUP BY direction, dose, is_control
    """
    actual, expected = np.transpose(steered_home.fetch_rows(query))
    assert len(set(expected)) > 1
    assert actual == pytest.approx(expected)


def test_report_escapes_transcripts(steered_home):
    page = (steered_home.directory / "report.html").read_text()
    assert "&lt;script&gt;alert(1)" in page
    assert "<script>alert(1)" not in page


def test_runs_survive_only_while_their_direction_is_unchanged(base, steered_home, tmp_path, blank_figures):
    home = steered_home.copy_to(tmp_path / "home")
    zoo_directory = shutil.copytree(steered_home.directory.with_name("zoo"), tmp_path / "zoo")
    query = """
        SELECT direction, max(strength) * (SELECT avg(norm) FROM adapters) FROM {} WHERE NOT is_control GROUP BY ALL
    """
    norms = dict(home.fetch_rows(query.format("steering")))
    save_lora(base[1], zoo_directory / "a5", 9, target_modules=["q_proj"])
    home.run("build", zoo_directory)
    del norms["mean"]
    assert dict(home.fetch_rows(query.format("steering"))) == pytest.approx(norms)
    assert dict(home.fetch_rows(query.format("steering_transcripts"))) == pytest.approx(norms)

    save_lora(base[1], zoo_directory / "a2", 8, **TARGETS)
    home.run("build")
    assert home.fetch_column("SELECT DISTINCT direction FROM steering") == ["group/kind/a"]
    home.run("build", "--modules", "*q_proj")
    assert home.fetch_column("SELECT direction FROM steering") == []
    assert 'id="steering"' not in (home.directory / "report.html").read_text()


def test_language_axis_lowers_the_loss_on_its_family(data, home, blank_figures):
    directory = data / "multi_seed/high_drift"
    open_home(home.directory).run_build(
        directory / "adapters", labels=directory / "metadata.csv", label_column="family"
    )
    with open_current_build(Home.resolve(home.directory)) as context:
        space = load_direction_space(context)
        direction = space.read_coefficients("axis/language")
        factors = [space.compute_factors(c) for c in (direction, draw_control(space.frobenius_gram, direction, 0))]
    language_model = load_language_model("distilbert/distilgpt2")
    texts = json.loads((data / "multi_seed/texts.json").read_text())
    pairs = [
        (prompt, completion)
        for language in ("french", "german", "spanish", "italian")
        for prompt, completion in zip(texts["held_out_prompts"] * 2, texts["completions"][language], strict=True)
    ]
    tokenizer = copy.deepcopy(language_model.tokenizer)
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer([" ".join(pair) for pair in pairs], padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    for row, (prompt, _) in zip(labels, pairs, strict=True):
        row[: len(tokenizer.encode(prompt))] = -100

    def compute_loss():
        return float(language_model.model(**batch, labels=labels).loss)

    samples = sample_responses(language_model, encode_prompts(language_model, DEFAULT_PROMPTS, 16), 16)
    meter = DoseMeter(language_model, samples)
    base_loss = compute_loss()
    reductions = []
    for update in (ModelUpdate(language_model, item) for item in factors):
        with update.apply_strength(meter.find_strength(update, 0.25, 1.0).strength):
            reductions.append(base_loss - compute_loss())
    print(f"base_loss={base_loss:.2f}, reductions={reductions}")
    assert reductions[0] > max(reductions[1], 0) + 0.5
