"""The Gram on the CPU, against the study's einsum and against NumPy's symmetric product of stacked factors."""

import os
import shutil
from collections import Counter
from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np
import torch
from safetensors.numpy import load_file

from assets_pkg.kernels.exact import count_exact_flops
from tests.benchmarks.timing import (
    evict_from_page_cache,
    load_into_page_cache,
    measure_command,
    measure_seconds,
    measure_sgemm_rate,
)
from tests.helpers.home import HomeClient
from tests.helpers.zoos import compute_cosine_error, write_adapter

BASELINE_ROW_COUNT = 4
MIN_SAMPLE_SECONDS = 0.5


@dataclass(frozen=True)
class ZooSpec:
    """The size of a synthetic zoo. `module_shapes` is {module: (d_in, d_out)}."""

    adapter_count: int
    rank: int
    module_shapes: dict
    dtype: type = np.float32


def build_module_shapes(layer_count, *shapes):
    return {
        f"model.layers.{layer}.m{index}": shape for layer in range(layer_count) for index, shape in enumerate(shapes)
    }


MLP = {"gate": (2560, 9216), "up": (2560, 9216), "down": (9216, 2560)}
LINEAR_ATTENTION = {"a": (2560, 32), "b": (2560, 32), "qkv": (2560, 8192), "z": (2560, 4096), "out": (4096, 2560)}
ATTENTION = {"q": (2560, 8192), "k": (2560, 1024), "v": (2560, 1024), "o": (4096, 2560)}
# The first four of the 32 layers of the study's Qwen3.5-4B.
STUDY_MODULE_SHAPES = {
    f"model.layers.{layer}.{name}": shape
    for layer, attention in enumerate([LINEAR_ATTENTION] * 3 + [ATTENTION])
    for name, shape in (attention | MLP).items()
}
STUDY_ZOO = ZooSpec(134, 64, STUDY_MODULE_SHAPES)
OTHER_ZOOS = {
    "10 adapters, rank 64": ZooSpec(10, 64, build_module_shapes(32, (4096, 4096), (4096, 1024), (4096, 11008))),
    "1,000 adapters, rank 8": ZooSpec(1000, 8, build_module_shapes(12, (768, 2304), (768, 768))),
    "200 adapters, rank 4": ZooSpec(200, 4, build_module_shapes(32, (4096, 4096), (4096, 1024))),
    "40 adapters, rank 256": ZooSpec(40, 256, build_module_shapes(2, (2048, 2048), (2048, 5632))),
    "100 adapters, rank 16, bfloat16": ZooSpec(
        100, 16, build_module_shapes(16, (3072, 3072), (8192, 3072)), ml_dtypes.bfloat16
    ),
    "100 adapters, 3,000 tiny modules": ZooSpec(100, 4, build_module_shapes(1500, (64, 96), (96, 64))),
}


def write_zoo(directory, spec, indices=None):
    """Write the adapters at `indices`, by default all. lora_B is random, and lora_A is 1% from one initialization."""

    def draw_uniform(rng, *shape):
        return rng.random(shape, np.float32) - 0.5

    rng = np.random.default_rng(0)
    initializations = {module: draw_uniform(rng, spec.rank, d_in) for module, (d_in, _) in spec.module_shapes.items()}
    for index in range(spec.adapter_count) if indices is None else indices:
        rng = np.random.default_rng(index + 1)
        factors = {}
        for module, (d_in, d_out) in spec.module_shapes.items():
            lora_a = initializations[module] + 0.01 * draw_uniform(rng, spec.rank, d_in)
            factors[module] = (lora_a, draw_uniform(rng, d_out, spec.rank))
        write_adapter(directory / f"{index:04}", factors, dtype=spec.dtype)
    os.sync()


def compute_einsum_row(lora_a, lora_b, index):
    lora_b_products = torch.einsum("or,nos->nrs", lora_b[index], lora_b)
    lora_a_products = torch.einsum("ri,nsi->nrs", lora_a[index], lora_a)
    return (lora_b_products * lora_a_products).sum((1, 2))


def estimate_baseline_seconds(spec):
    """Extrapolate the study's einsum from a few rows of each shape, with the factors already in memory."""

    def estimate_module_seconds(d_in, d_out):
        lora_a = torch.randn(spec.adapter_count, spec.rank, d_in)
        lora_b = torch.randn(spec.adapter_count, d_out, spec.rank)
        compute_row = partial(compute_einsum_row, lora_a, lora_b)
        compute_row(0)
        row_seconds = [measure_seconds(partial(compute_row, index)) for index in range(BASELINE_ROW_COUNT)]
        return spec.adapter_count * np.median(row_seconds)

    return sum(count * estimate_module_seconds(*shape) for shape, count in Counter(spec.module_shapes.values()).items())


def compute_stacked_gram(lora_a, lora_b, rank):
    """Both factors have shape (n·rank, d). NumPy uses the symmetric product for `x @ x.T`."""
    terms = (lora_a @ lora_a.T) * (lora_b @ lora_b.T)
    return terms.reshape(-1, rank, len(terms) // rank, rank).sum((1, 3))


def estimate_numpy_seconds(spec):
    """Time one whole module of each shape, with the factors already stacked in memory."""

    def measure_module_seconds(d_in, d_out):
        rng = np.random.default_rng(0)
        factors = [rng.random((spec.adapter_count * spec.rank, length), np.float32) for length in (d_in, d_out)]
        compute_gram = partial(compute_stacked_gram, *factors, spec.rank)
        seconds = [measure_seconds(compute_gram)]
        while sum(seconds) < MIN_SAMPLE_SECONDS:
            seconds.append(measure_seconds(compute_gram))
        return np.median(seconds)

    return sum(count * measure_module_seconds(*shape) for shape, count in Counter(spec.module_shapes.values()).items())


def estimate_baselines(spec):
    return {"einsum": estimate_baseline_seconds(spec), "NumPy": estimate_numpy_seconds(spec)}


def measure_reading_seconds(zoo_directory):
    return measure_seconds(lambda: [len(load_file(path)) for path in zoo_directory.rglob("*.safetensors")])


def print_speedup(label, measurement, baselines, spec=None):
    """With the `spec` of an exact Gram, also print the share of sgemm's rate that it reached."""
    rate_clause = ""
    if spec:
        row_size = (spec.adapter_count, spec.adapter_count * spec.rank)
        flops = sum(count_exact_flops(row_size, None, *shape).minimum for shape in spec.module_shapes.values())
        rate_clause = f", {flops / measurement.seconds / measure_sgemm_rate():.0%} of sgemm"
    speedups = [f"{seconds / measurement.seconds:.2f}x {name}'s {seconds:.1f} s" for name, seconds in baselines.items()]
    print(f"  {label}: {measurement}; {', '.join(speedups)}{rate_clause}")


def benchmark_study_shapes(directory):
    """134 adapters of rank 64 over 31 modules (8.7 GB). The baselines are timed on samples and read no files."""
    zoo_directory = directory / "zoo"
    write_zoo(zoo_directory, STUDY_ZOO)
    baselines = estimate_baselines(STUDY_ZOO)
    exact_arguments = ("gram", zoo_directory, "-o", directory / "exact.npz")
    bounded_arguments = ("gram", zoo_directory, "-o", directory / "bounded.npz", "--tolerance", 0.005)
    load_into_page_cache(zoo_directory)
    print_speedup("exact", measure_command(*exact_arguments), baselines, STUDY_ZOO)
    load_into_page_cache(zoo_directory)
    print_speedup("--tolerance 0.005", measure_command(*bounded_arguments), baselines)
    with np.load(directory / "bounded.npz") as bounded, np.load(directory / "exact.npz") as exact:
        error = compute_cosine_error(bounded["G"], exact["G"])
        print(f"    bound {bounded['error_bound']:.1e}, worst error {error:.1e}")
    evict_from_page_cache(zoo_directory)
    print_speedup("--tolerance 0.005, cold disk cache", measure_command(*bounded_arguments), baselines)

    bounded_build = measure_command("build", zoo_directory, "--tolerance", 0.005, "--home", directory / "bounded")
    print(f"  cold build with --tolerance 0.005: {bounded_build}")
    home = HomeClient(directory / "home")
    gram_seconds = []
    for label, added_indices in (("cold build", []), ("build with one more adapter", [STUDY_ZOO.adapter_count])):
        write_zoo(zoo_directory, STUDY_ZOO, added_indices)
        load_into_page_cache(zoo_directory)
        build = measure_command("build", zoo_directory, "--home", home.directory)
        hashing_seconds = home.fetch_metric("seconds", "adapters")
        gram_seconds.append(home.fetch_metric("seconds", "gram"))
        print(f"  {label}: {build}; hashing {hashing_seconds:.1f} s, Gram {gram_seconds[-1]:.1f} s")
    print(f"    the Gram step for one adapter is 1/{gram_seconds[0] / gram_seconds[1]:.0f} of the cold one")

    export = measure_command("export", "pc1", "--rank", 64, "-o", directory / "pc1", "--home", home.directory)
    print(f"  export pc1 --rank 64: {export}")


def benchmark_other_shapes(directory):
    """The exact `lora-atlas gram`, start-up included, against baselines that have neither start-up nor reading."""
    zoo_directory = directory / "zoo"
    arguments = ("gram", zoo_directory, "-o", directory / "gram.npz")
    for label, spec in OTHER_ZOOS.items():
        write_zoo(zoo_directory, spec)
        baselines = estimate_baselines(spec)
        load_into_page_cache(zoo_directory)
        exact = measure_command(*arguments)
        print_speedup(label, exact, baselines, spec)
        print(f"    reading the files with safetensors: {measure_reading_seconds(zoo_directory):.2f} s")
        output = measure_command(*arguments, "--metric", "output")
        print(f"    --metric output: {output}; {output.seconds / exact.seconds:.2f} of the Frobenius time")
        if spec.dtype is not np.float32:
            evict_from_page_cache(zoo_directory)
            print_speedup("the same, cold disk cache", measure_command(*arguments), baselines, spec)
        shutil.rmtree(zoo_directory)
