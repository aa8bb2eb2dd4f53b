"""Small zoos, and reference answers from dense float64 updates, by code that shares nothing with the product."""

import json
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes  # noqa: F401  (lets safetensors load bfloat16)
import numpy as np
from safetensors.numpy import load_file, save_file

WEIGHTS_FILE = "adapter_model.safetensors"
CONFIG_FILE = "adapter_config.json"
# {module: (d_in, d_out)}
MODULE_SHAPES = {
    f"model.layers.{layer}.{kind}": shape for layer in range(6) for kind, shape in (("q", (12, 10)), ("up", (12, 20)))
}


def generate_factors(seed, rank=2, shapes=MODULE_SHAPES):
    """Return {module: (lora_A, lora_B)} with standard normal entries."""
    rng = np.random.default_rng(seed)
    return {
        module: (rng.standard_normal((rank, d_in)), rng.standard_normal((d_out, rank)))
        for module, (d_in, d_out) in shapes.items()
    }


def write_adapter(directory, factors, *, dtype=np.float32, extra_tensors=None, prefix="base_model.model.", **config):
    """Write a PEFT adapter, and return its directory."""
    directory.mkdir(parents=True, exist_ok=True)
    tensors = {
        f"{prefix}{module}.lora_{letter}.weight": np.ascontiguousarray(factor).astype(dtype)
        for module, pair in factors.items()
        for letter, factor in zip("AB", pair, strict=True)
    }
    save_file(tensors | (extra_tensors or {}), directory / WEIGHTS_FILE)
    rank = len(next(iter(factors.values()))[0])
    defaults = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "base_model_name_or_path": "org/base"}
    (directory / CONFIG_FILE).write_text(json.dumps(defaults | config))
    return directory


def edit_config(directory, **changes):
    config_path = directory / CONFIG_FILE
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | changes))


def read_updates(directory):
    """Return {module: ΔW} of a plain PEFT adapter."""
    tensors = load_file(directory / WEIGHTS_FILE)
    config = json.loads((directory / CONFIG_FILE).read_text())
    scale = config["lora_alpha"] / config["r"]
    updates = {}
    for key, lora_a in tensors.items():
        if "lora_A" in key:
            module = key.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
            updates[module] = scale * tensors[key.replace("lora_A", "lora_B")].astype(float) @ lora_a.astype(float)
    return updates


def flatten_updates(adapters):
    """Turn a list of {module: ΔW} into one row per adapter. A missing module is zeros."""
    sizes = dict(sorted((module, update.size) for updates in adapters for module, update in updates.items()))
    return np.array(
        [
            np.concatenate([np.ravel(updates.get(module, np.zeros(size))) for module, size in sizes.items()])
            for updates in adapters
        ]
    )


def read_dense_vectors(zoo_directory):
    """Return one row per adapter, sorted by name."""
    directories = sorted((path.parent for path in zoo_directory.glob(f"*/{WEIGHTS_FILE}")), key=lambda path: path.name)
    return flatten_updates([read_updates(directory) for directory in directories])


def compute_dense_gram(zoo_directory):
    vectors = read_dense_vectors(zoo_directory)
    return vectors @ vectors.T


def compute_cosine_error(actual, expected):
    """Return the largest difference between two Grams, relative to the expected norms."""
    norms = np.sqrt(np.diag(expected)).clip(min=1e-30)
    return np.abs((np.asarray(actual) - expected) / np.outer(norms, norms)).max()


def assert_gram_matches_dense(gram, zoo_directory):
    assert compute_cosine_error(gram, compute_dense_gram(zoo_directory)) < 1e-6


def write_mixed_zoo(directory, adapter_count=7):
    """Write adapters of mixed ranks and scales, one of which lacks some modules."""
    for index in range(adapter_count):
        shapes = dict(list(MODULE_SHAPES.items())[3:]) if index == 1 else MODULE_SHAPES
        factors = generate_factors(index, (1, 3, 16)[index % 3], shapes)
        write_adapter(directory / f"a{index}", factors, lora_alpha=1.5 + index)
    return directory


@dataclass
class PlantedZoo:
    """Adapters with two planted factors, X and Y: dense targets projected onto the rows of a shared lora_A."""

    directory: Path
    labels_path: Path | None = None
    initialization: int = 0
    loadings: tuple = (0.8, 0.65)

    def write_adapter(self, name, factor=0, keying=1, seed=0, drift=0.01):
        common_rng = np.random.default_rng(99)
        initialization_rng = np.random.default_rng([7, self.initialization])
        unique_rng = np.random.default_rng([seed, *name.encode()])
        drift_rng = np.random.default_rng([8, self.initialization, *name.encode()])
        loading = self.loadings[factor]
        factors = {}
        for module, (d_in, d_out) in MODULE_SHAPES.items():
            common_part = common_rng.standard_normal((2, d_out, d_in))[factor]
            unique_part = unique_rng.standard_normal((d_out, d_in))
            target = keying * loading * common_part + (1 - loading**2) ** 0.5 * unique_part
            lora_a = initialization_rng.standard_normal((4, d_in)) + drift * drift_rng.standard_normal((4, d_in))
            factors[module] = (lora_a, target @ np.linalg.pinv(lora_a))
        return write_adapter(self.directory / name, factors)


def write_planted_zoo(directory, adapter_count=12, **options):
    """Write adapters a00, a01, ... and, beside their directory, a labels file."""
    zoo = PlantedZoo(directory, directory.with_suffix(".csv"), **options)
    lines = ["adapter,factor,keying"]
    for index in range(adapter_count):
        factor = index % 2
        keying = (1, -1)[index // 2 % 2]
        zoo.write_adapter(f"a{index:02}", factor, keying)
        lines.append(f"a{index:02},{'XY'[factor]},{keying}")
    zoo.labels_path.write_text("\n".join(lines) + "\n")
    return zoo
