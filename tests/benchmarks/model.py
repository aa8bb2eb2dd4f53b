"""The commands that run a base model. They need the `model` extra, and download distilgpt2."""

import numpy as np

from assets_pkg.io.base_model_location import resolve_base_model
from tests.benchmarks.timing import measure_command
from tests.helpers.zoos import generate_factors, write_adapter

BASE_MODEL = "distilbert/distilgpt2"
MODULE_SHAPES = {f"transformer.h.{layer}.attn.c_attn": (768, 2304) for layer in range(6)}
RANK = 4
FACTOR_SCALE = 0.03
ADAPTER_COUNTS = (134, 1340)


def write_model_zoo(directory, adapter_count):
    """Write adapters that share lora_A, and whose lora_B is a multiple of one direction plus noise."""
    shared_factors = generate_factors(0, RANK, MODULE_SHAPES)
    for index, loading in enumerate(np.linspace(-1, 1, adapter_count), 1):
        noise = generate_factors(index, RANK, MODULE_SHAPES)
        factors = {
            module: (FACTOR_SCALE * lora_a, FACTOR_SCALE * (loading * lora_b + noise[module][1]))
            for module, (lora_a, lora_b) in shared_factors.items()
        }
        config = {"base_model_name_or_path": BASE_MODEL, "fan_in_fan_out": True, "target_modules": ["c_attn"]}
        write_adapter(directory / f"a{index:04}", factors, **config)


def benchmark_model_commands(directory, adapter_counts=ADAPTER_COUNTS):
    """`gram --metric activation`, and `steer` with its defaults, on distilgpt2."""
    resolve_base_model(BASE_MODEL)  # so that the download is not timed
    for adapter_count in adapter_counts:
        zoo_directory = directory / f"zoo_{adapter_count}"
        home_options = ["--base-model", BASE_MODEL, "--home", directory / f"home_{adapter_count}"]
        write_model_zoo(zoo_directory, adapter_count)
        print(f" {adapter_count:,} adapters")
        gram_options = ["--metric", "activation", "--base-model", BASE_MODEL, "-o", directory / "gram.npz"]
        print(f"  gram --metric activation: {measure_command('gram', zoo_directory, *gram_options)}")
        measure_command("build", zoo_directory, *home_options)
        print(f"  steer: {measure_command('steer', 'pc1', *home_options)}")
