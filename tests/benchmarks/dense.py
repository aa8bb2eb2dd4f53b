"""The Gram of full fine-tunes, against a plain dense NumPy Gram."""

import json
import os
import sys

import numpy as np
from safetensors.numpy import save_file

from tests.benchmarks.timing import load_into_page_cache, measure_command, measure_process
from tests.helpers.zoos import compute_cosine_error

# Every update is a row of one float32 matrix, which is multiplied by its transpose.
BASELINE_SCRIPT = """
import pathlib, sys
import numpy as np
from safetensors.numpy import load_file

def read_vector(directory):
    return np.concatenate([tensor.ravel() for _, tensor in sorted(load_file(directory / "model.safetensors").items())])

base_directory, zoo_directory, output_path = map(pathlib.Path, sys.argv[1:])
base = read_vector(base_directory)
directories = sorted(zoo_directory.iterdir())
updates = np.empty((len(directories), len(base)), np.float32)
for update, directory in zip(updates, directories):
    np.subtract(read_vector(directory), base, out=update)
np.save(output_path, updates @ updates.T)
"""


def build_gpt2_shapes(width, layer_count, vocabulary_size):
    """Return the stored shape of each tensor of GPT-2, whose Conv1D weights are (d_in, d_out)."""
    weight_shapes = {"ln_f": (width,)}
    for layer in range(layer_count):
        layer_shapes = {
            "ln_1": (width,),
            "ln_2": (width,),
            "attn.c_attn": (width, 3 * width),
            "attn.c_proj": (width, width),
            "mlp.c_fc": (width, 4 * width),
            "mlp.c_proj": (4 * width, width),
        }
        weight_shapes |= {f"h.{layer}.{name}": shape for name, shape in layer_shapes.items()}
    shapes = {"wte.weight": (vocabulary_size, width), "wpe.weight": (1024, width)}
    for name, shape in weight_shapes.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return {f"transformer.{name}": shape for name, shape in shapes.items()}


def write_model(directory, tensors, config):
    directory.mkdir(parents=True)
    save_file(tensors, directory / "model.safetensors", metadata={"format": "pt"})
    (directory / "config.json").write_text(json.dumps(config))


def write_full_fine_tunes(directory, model_count, width, layer_count, vocabulary_size):
    """Write `base`, and the fine-tunes under `zoo`."""
    rng = np.random.default_rng(0)
    shapes = build_gpt2_shapes(width, layer_count, vocabulary_size)
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "n_embd": width, "n_layer": layer_count}
    base = {name: rng.random(shape, np.float32) - 0.5 for name, shape in shapes.items()}
    write_model(directory / "base", base, config)
    for index in range(model_count):
        tensors = {name: weight + 0.01 * rng.random(weight.shape, np.float32) for name, weight in base.items()}
        write_model(directory / f"zoo/{index:02}", tensors, config)


def benchmark_full_fine_tunes(directory, model_count=20, width=768, layer_count=6, vocabulary_size=50257):
    """20 full fine-tunes of distilgpt2's size (82M float32 parameters, 6.9 GB with the base). Both read the files."""
    write_full_fine_tunes(directory, model_count, width, layer_count, vocabulary_size)
    os.sync()
    paths = (directory / "base", directory / "zoo", directory / "baseline.npy")
    load_into_page_cache(directory)
    baseline = measure_process(sys.executable, "-c", BASELINE_SCRIPT, *paths)
    print(f"  dense NumPy: {baseline}")
    load_into_page_cache(directory)
    gram = measure_command("gram", directory / "zoo", "--base-model", directory / "base", "-o", directory / "gram.npz")
    print(f"  gram --base-model: {gram}; {baseline.seconds / gram.seconds:.1f}x the baseline's speed")
    with np.load(directory / "gram.npz") as result:
        error = compute_cosine_error(np.load(directory / "baseline.npy"), result["G"])
    print(f"    largest difference of a cosine from the baseline, whose sums are float32: {error:.1e}")
