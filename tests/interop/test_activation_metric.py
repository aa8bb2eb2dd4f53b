"""The `activation` metric on real transformers models, against moments from independent hooks."""

import csv
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from assets_pkg.api.gram import compute_gram
from assets_pkg.api.home import open_home
from assets_pkg.compute.cache import Cache
from assets_pkg.errors import InputError
from assets_pkg.home import Home
from assets_pkg.model import activations_inputs
from assets_pkg.model.activations import ModuleShape, measure_input_roots
from assets_pkg.model.activations_moments import DenseMoment
from assets_pkg.model.loading import LanguageModel, load_language_model
from assets_pkg.operations.build_adapters import open_current_build
from assets_pkg.operations.input_roots import load_build_roots
from tests.helpers.cli import run_cli
from tests.helpers.zoos import compute_cosine_error, generate_factors, read_updates, write_adapter

VOCABULARY_SIZE = 30
MODEL_OPTIONS = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
SHAPES = {
    f"model.layers.{layer}.{kind}": shape
    for layer in range(2)
    for kind, shape in {"self_attn.q_proj": (8, 8), "mlp.up_proj": (8, 12), "mlp.down_proj": (12, 8)}.items()
}
SEQUENCES = [np.random.default_rng(length).integers(VOCABULARY_SIZE, size=length).tolist() for length in range(2, 26)]


@pytest.fixture(scope="module")
def base_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("base")
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**MODEL_OPTIONS, initializer_range=0.5)).save_pretrained(
        directory
    )
    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY_SIZE)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="w0").save_pretrained(directory)
    return directory


@pytest.fixture
def text_path(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("\n".join(" ".join(f"w{token}" for token in sequence) for sequence in SEQUENCES))
    return path


@pytest.fixture
def source(tmp_path):
    for index in range(4):
        write_adapter(tmp_path / "zoo" / f"a{index}", generate_factors(index, 2, SHAPES))
    return tmp_path / "zoo"


def compute_dense_moments(model, names):
    inputs = {name: [] for name in names}
    for name in names:
        model.get_submodule(name).register_forward_pre_hook(lambda _, args, rows=inputs[name]: rows.append(args[0][0]))
    with torch.no_grad():
        for sequence in SEQUENCES:
            model(torch.tensor([sequence]))
    matrices = {name: torch.cat([block[1:] for block in blocks]).double().numpy() for name, blocks in inputs.items()}
    return {name: matrix.T @ matrix / len(matrix) for name, matrix in matrices.items()}


def compute_expected_gram(base_directory, source):
    moments = compute_dense_moments(transformers.AutoModelForCausalLM.from_pretrained(base_directory), SHAPES)
    updates = [read_updates(directory) for directory in sorted(source.iterdir())]
    return np.array(
        [[sum(np.trace(a[name] @ moments[name] @ b[name].T) for name in SHAPES) for b in updates] for a in updates]
    )


def test_full_rank_matches_dense_trace(base_directory, source, text_path):
    gram = compute_gram(
        source, metric="activation", base_model=str(base_directory), activation_text=str(text_path), activation_rank=12
    )
    assert gram.metric == "activation"
    assert compute_cosine_error(gram.matrix, compute_expected_gram(base_directory, source)) < 1e-5


def test_streamed_root_matches_truncated_svd():
    rows = np.random.default_rng(0).standard_normal((1000, 300)) / np.arange(1, 301)
    moment = DenseMoment(300, 4)
    for block in torch.tensor(rows, dtype=torch.float32).split(50):
        moment.add_rows(block)
    _, singular_values, vectors = np.linalg.svd(rows, full_matrices=False)
    expected = vectors[:4].T * singular_values[:4] ** 2 @ vectors[:4]
    root = moment.compute_root()
    assert np.linalg.norm(root @ root.T - expected) < 1e-4 * np.linalg.norm(expected)


def test_embeddings_vectors_and_unmeasurable_modules():
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY_SIZE, n_embd=8, n_layer=1, n_head=2, add_cross_attention=True
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    shapes = {
        "transformer.wte": ModuleShape(8, VOCABULARY_SIZE),
        "transformer.h.0.mlp.c_fc": ModuleShape(32, 8),
        "transformer.h.0.mlp.c_fc.bias": ModuleShape(32, 1),
        "transformer.ln_f.weight": ModuleShape(8, 1),
        "transformer.h.0.crossattention.q_attn": ModuleShape(8, 8),
        "transformer.h.0.mlp.c_proj": ModuleShape(8, 33),
        "transformer.h.0.mlp.experts": ModuleShape(8, 8, 4),
        "score": ModuleShape(2, 8),
    }
    result = measure_input_roots(LanguageModel("gpt2", model, None), shapes, SEQUENCES, VOCABULARY_SIZE)
    tokens = [token for sequence in SEQUENCES for token in sequence[1:]]
    expected_moments = {
        "transformer.wte": np.diag(np.bincount(tokens, minlength=VOCABULARY_SIZE) / len(tokens)),
        "transformer.h.0.mlp.c_fc.bias": 1,
        "transformer.ln_f.weight": 1,
        "transformer.h.0.crossattention.q_attn": 0,
        **compute_dense_moments(model, ["transformer.h.0.mlp.c_fc"]),
    }
    for name, expected in expected_moments.items():
        np.testing.assert_allclose(result.roots[name] @ result.roots[name].T, expected, atol=1e-5)
    assert set(result.unsupported_reasons) == set(shapes) - set(expected_moments)


def test_unknown_module_must_be_excluded(base_directory, source, text_path):
    write_adapter(source / "extra", generate_factors(9, 2, {**SHAPES, "model.layers.7.mlp.up_proj": (8, 12)}))
    options = {"metric": "activation", "base_model": str(base_directory), "activation_text": str(text_path)}
    with pytest.raises(InputError, match=r"layers\.7\.mlp\.up_proj is not in the base model"):
        compute_gram(source, **options)
    assert compute_gram(source, exclude_modules=["*layers.7*"], **options).norms.all()


def test_samples_depend_only_on_seed(base_directory):
    language_model = load_language_model(str(base_directory))
    first, repeated, other = (activations_inputs.sample_sequences(language_model, seed) for seed in (0, 0, 1))
    assert first == repeated != other


def test_version_follows_contents(base_directory, tmp_path):
    def compute_version(directory=base_directory, excerpts=(), rank=1, seed=0):
        inputs = activations_inputs.ActivationInputs(directory, {}, list(excerpts), rank, seed)
        return inputs.compute_content_digest(Cache(tmp_path / "cache"))

    copied_directory = shutil.copytree(base_directory, tmp_path / "copy")
    assert compute_version(copied_directory) == compute_version()
    weights_path = copied_directory / "model.safetensors"
    weights_path.write_bytes(weights_path.read_bytes()[:-4] + bytes(4))
    changes = [{}, {"directory": copied_directory}, {"excerpts": "a"}, {"excerpts": "b"}, {"rank": 2}, {"seed": 1}]
    assert len({compute_version(**change) for change in changes}) == len(changes)


def test_changed_adapter_runs_no_model(base_directory, source, text_path, home, blank_figures):
    home.directory.mkdir(exist_ok=True)
    (home.directory / "atlas.toml").write_text(f'activation_text = "{text_path}"\nactivation_rank = 12\n')
    run_cli("build", source, "--home", home.directory, "--metric", "activation", "--base-model", base_directory)
    write_adapter(source / "a0", generate_factors(99, 2, SHAPES))
    with mock.patch.object(activations_inputs, "load_language_model", side_effect=AssertionError):
        run_cli("build", "--home", home.directory)
        with open_current_build(Home.resolve(home.directory)) as context:
            assert set(load_build_roots(context.home, context.summary).roots) == set(SHAPES)
            gram = context.summary.gram.values
        open_home(home.directory).export_direction("pc1", output_directory=source.parent / "export")
    assert compute_cosine_error(gram, compute_expected_gram(base_directory, source)) < 1e-5


def test_initialization_explains_little_of_leading_components(data):
    directory = data / "multi_seed" / "low_drift"
    gram = compute_gram(directory / "adapters", metric="activation", base_model="distilbert/distilgpt2")
    rows = {row["adapter"]: row for row in csv.DictReader((directory / "metadata.csv").read_text().splitlines())}
    centring = np.eye(len(rows)) - 1 / len(rows)
    components = np.linalg.eigh(centring @ gram.matrix @ centring).eigenvectors[:, -2:]

    def compute_explained_shares(column):
        values = np.array([rows[name][column] for name in gram.names])
        design = (values[:, None] == np.unique(values)).astype(float)
        return ((design @ np.linalg.lstsq(design, components)[0]) ** 2).sum(axis=0)

    assert compute_explained_shares("seed").max() < 0.1
    assert compute_explained_shares("family").min() > 0.8
