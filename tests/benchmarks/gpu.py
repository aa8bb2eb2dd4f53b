"""The Gram on a GPU, against the study's einsum on the same GPU."""

import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np
import torch
from safetensors import safe_open

from assets_pkg._utils.threads import CORE_COUNT
from assets_pkg.io.factor_reader import FactorReader
from assets_pkg.kernels.buffers import BufferPool
from assets_pkg.kernels.device import get_device
from assets_pkg.kernels.exact import compute_exact_products
from assets_pkg.kernels.factor_batch import FactorBatch
from resources.engines.base import TASKS_PER_WORKER
from tests.benchmarks.gram import STUDY_ZOO, compute_einsum_row, write_zoo
from tests.benchmarks.timing import measure_command, measure_seconds
from tests.helpers.cli import run_gram_command
from tests.helpers.factor_batches import open_zoo
from tests.helpers.zoos import WEIGHTS_FILE, compute_cosine_error

LORA_SCALE = 2  # lora_alpha / r, as `write_adapter` sets them


def compute_einsum_gram(lora_a, lora_b):
    return torch.stack([compute_einsum_row(lora_a, lora_b, index) for index in range(len(lora_a))]).cpu().numpy()


def compute_einsum_gram_from_files(zoo_directory, dtype=torch.float32):
    with ExitStack() as stack:
        paths = sorted(zoo_directory.glob(f"*/{WEIGHTS_FILE}"))
        files = [stack.enter_context(safe_open(path, "pt", "cuda")) for path in paths]

        def read_stacked_factors(key):
            return torch.stack([file.get_tensor(f"base_model.model.{key}.weight") for file in files]).to(dtype)

        return LORA_SCALE**2 * sum(
            compute_einsum_gram(read_stacked_factors(f"{module}.lora_A"), read_stacked_factors(f"{module}.lora_B"))
            for module in STUDY_ZOO.module_shapes
        )


def measure_warm_seconds(function):
    function()
    return np.median([measure_seconds(function) for _ in range(3)])


def measure_kernel_seconds(d_in, d_out):
    """Return the kernel's seconds and the baseline's. Both end with a copy to the host, which waits for the GPU."""
    adapter_count = STUDY_ZOO.adapter_count
    lora_a = torch.randn(adapter_count, STUDY_ZOO.rank, d_in, device="cuda")
    lora_b = torch.randn(adapter_count, d_out, STUDY_ZOO.rank, device="cuda")
    batches = [FactorBatch(np.arange(adapter_count), np.ones(adapter_count), lora_a, lora_b)]
    seconds = measure_warm_seconds(lambda: compute_exact_products(batches, batches, get_device("cuda")))
    baseline_seconds = measure_warm_seconds(lambda: compute_einsum_gram(lora_a, lora_b))
    return np.array([seconds, baseline_seconds])


def print_speedup(label, seconds, baseline_seconds):
    print(f"  {label}: {seconds:.2f} s; {baseline_seconds / seconds:.1f}x the baseline's {baseline_seconds:.2f} s")


def upload_zoo(adapters):
    """Read and upload every module as a pass does, without computing anything."""

    def upload_modules(module_names):
        reader = FactorReader(adapters, module_names, BufferPool())
        for module_name in module_names:
            with reader.read_matrices(module_name, range(len(adapters)), get_device("cuda").accelerator):
                pass

    module_names = sorted(adapters[0].layout.modules)
    with ThreadPoolExecutor(TASKS_PER_WORKER) as pool:
        list(pool.map(upload_modules, [module_names[task::TASKS_PER_WORKER] for task in range(TASKS_PER_WORKER)]))
    torch.cuda.synchronize()


def read_zoo(zoo_directory, device_name):
    """Index, hash and sketch the adapters without a cache, as a cold build does."""
    with open_zoo(zoo_directory, device=device_name) as (_, zoo):
        return zoo


def benchmark_files(directory, spec):
    zoo_directory = directory / "zoo"
    with ThreadPoolExecutor(CORE_COUNT) as pool:
        list(pool.map(partial(write_zoo, zoo_directory, spec), np.array_split(range(spec.adapter_count), CORE_COUNT)))
    (directory / "cuda.toml").write_text('device = "cuda"')
    compute_gram = partial(run_gram_command, zoo_directory, directory, "--settings", directory / "cuda.toml")
    print(f"  from {np.dtype(spec.dtype).name} files, in a running process")
    seconds = measure_warm_seconds(compute_gram)
    print_speedup("  gram", seconds, measure_warm_seconds(lambda: compute_einsum_gram_from_files(zoo_directory)))
    zoo = read_zoo(zoo_directory, "cpu")
    upload_seconds = measure_warm_seconds(lambda: upload_zoo(zoo.adapters))
    print(f"    {seconds / upload_seconds:.2f}x the {upload_seconds:.2f} s of reading and uploading alone")
    error = compute_cosine_error(compute_gram()["G"], compute_einsum_gram_from_files(zoo_directory, torch.float64))
    print(f"    worst cosine error against float64: {error:.1e}")
    assert read_zoo(zoo_directory, "cuda").content_hashes == zoo.content_hashes
    gpu_seconds = measure_warm_seconds(lambda: read_zoo(zoo_directory, "cuda"))
    cpu_seconds = measure_seconds(lambda: read_zoo(zoo_directory, "cpu"))
    print(f"    hashing and sketches: {gpu_seconds:.2f} s; {cpu_seconds:.2f} s on the CPU")
    for options in (("--tolerance", 0.005), ("--metric", "output")):
        print(f"    {options[0]} {options[1]}, once: {measure_seconds(partial(compute_gram, *options)):.2f} s")
    for label, options in (("the GPU", ("--settings", directory / "cuda.toml")), ("the CPU", ())):
        measurement = measure_command("gram", zoo_directory, "-o", directory / "gram.npz", *options)
        print(f"    the whole command, once, on {label}: {measurement}")
    shutil.rmtree(zoo_directory)


def benchmark_study_shapes(directory):
    """The zoo of `gram`, with every row of the baseline on the same GPU. Medians of three warm runs."""
    if not torch.cuda.is_available():
        print("  torch sees no GPU")
        return
    print(f"  {torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"  tensor cores: {get_device('cuda').accelerator.uses_tensor_cores}")
    shape_counts = Counter(STUDY_ZOO.module_shapes.values())
    kernel_seconds = sum(count * measure_kernel_seconds(*shape) for shape, count in shape_counts.items())
    print_speedup("factors on the GPU", *kernel_seconds)
    for dtype in (np.float32, ml_dtypes.bfloat16):
        benchmark_files(directory, replace(STUDY_ZOO, dtype=dtype))
