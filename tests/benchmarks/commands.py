"""The latency of each command, and the growth of a home over many builds."""

import shutil
import subprocess
import time
from contextlib import closing
from functools import partial

import lora_atlas
import numpy as np

from assets_pkg.assets.execution.fingerprints import compute_fingerprints
from assets_pkg.compute.null_cache import NULL_SPECTRA_PREFIX
from assets_pkg.config import Settings
from assets_pkg.home import Home
from assets_pkg.io.synthetic import write_demo_zoo, write_planted_adapters
from resources.engines.local import LocalEngine
from tests.benchmarks.timing import measure_command, measure_seconds
from tests.helpers.home import HomeClient
from tests.helpers.paths import PROGRAM
from tests.interop.servers import run_server

DIAGNOSTIC_ASSETS = ["intervals", "effective_n", "significance", "influence"]
GROUPING_ASSETS = ["metadata_tests", "clusters", "neighbours"]
GROWTH_BUILD_COUNT = 100
GROWING_PATHS = {
    "catalogue": "store/master.duckdb",
    "cache": "cache",
    "artifacts": "artifacts",
    "Dagster": "dagster",
}


def replace_adapter(zoo_directory, name, seed):
    """Write an adapter with the demo's initialization of lora_A and its factors, but with other loadings."""
    loadings = 0.3 * np.random.default_rng(seed).standard_normal((1, 5))
    write_planted_adapters(zoo_directory / "adapters", [name], loadings)


def measure_disk_usage_kb(path):
    return int(subprocess.check_output(["du", "-sk", path]).split()[0])


def benchmark_array_api(gram_path, labels_path):
    gram = lora_atlas.read_gram(gram_path)
    labels = lora_atlas.read_labels(labels_path)
    cosines = lora_atlas.compute_cosines(gram, centred=True)
    calls = [
        partial(lora_atlas.fit_pca, gram),
        partial(lora_atlas.compute_cosines, gram, centred=True),
        partial(lora_atlas.run_parallel_analysis, cosines),
        partial(lora_atlas.fit_factor_model, cosines, labels=labels),
        partial(lora_atlas.analyse_metadata, gram, labels),
        partial(lora_atlas.find_neighbours, gram),
        partial(lora_atlas.find_clusters, gram),
    ]
    print(f"  API: {', '.join(f'{call.func.__name__} {measure_seconds(call):.2f} s' for call in calls)}")


def benchmark_weight_commands(directory, zoo_directory):
    """The commands that need no home, and the array API on the Gram that one of them writes."""
    adapter_directory = zoo_directory / "adapters"
    for metric in ("frobenius", "output"):
        measurement = measure_command("gram", adapter_directory, "--metric", metric, "-o", directory / f"{metric}.npz")
        print(f"  gram --metric {metric}: {measurement}")
    terms = sorted(adapter_directory.iterdir())
    print(f"  merge of all, --rank 8: {measure_command('merge', *terms, '--rank', 8, '-o', directory / 'merged')}")
    benchmark_array_api(directory / "frobenius.npz", zoo_directory / "labels.csv")


def benchmark_zoo_size(directory, copies):
    home = HomeClient(directory / "home")
    zoo_directory = directory / "zoo"
    write_demo_zoo(zoo_directory, copies=copies)
    write_demo_zoo(directory / "other", seed=1, copies=copies)

    def time_command(label, *arguments):
        measurement = measure_command(*arguments, "--home", home.directory)
        print(f"  {label}: {measurement}")
        return measurement.seconds

    print(f" {134 * copies:,} adapters")
    cold_seconds = time_command(
        "cold build", "build", zoo_directory / "adapters", "--labels", zoo_directory / "labels.csv"
    )
    report_bytes = (home.directory / "report.html").stat().st_size
    diagnostic_seconds = home.fetch_value("SELECT sum(seconds) FROM assets WHERE asset IN ?", DIAGNOSTIC_ASSETS)
    overhead = diagnostic_seconds / (cold_seconds - diagnostic_seconds)
    print(f"    the diagnostics add {overhead:.0%}; report {report_bytes / 1e6:.1f} MB")
    rows = home.fetch_rows("SELECT asset, seconds FROM assets WHERE asset IN ? ORDER BY asset", GROUPING_ASSETS)
    print(f"    {', '.join(f'{asset} {seconds:.2f} s' for asset, seconds in rows)}")
    unchanged_seconds = time_command("unchanged build", "build")
    replace_adapter(zoo_directory, "warm", 0)
    changed_seconds = time_command("build with one adapter changed", "build")
    unchanged_share, changed_share = np.divide([unchanged_seconds, changed_seconds], cold_seconds)
    print(f"    of a cold build: unchanged {unchanged_share:.2f}, changed {changed_share:.2f}")
    print(f"  --help: {measure_command('--help')}")
    time_command("sql", "sql", "FROM gram WHERE adapter_a = 'warm' ORDER BY cosine DESC LIMIT 5")
    time_command("diff", "diff", 1, 2)
    time_command("export --rank 8", "export", "centred_k5/1", "--rank", 8, "-o", directory / "export")
    time_command("place", "place", directory / "other/adapters/warm")
    # The null draws do not depend on the weights, and this build is not timed.
    other_home = Home(directory / "other_home")
    other_home.create()
    shutil.copytree(
        Home(home.directory).cache_directory / NULL_SPECTRA_PREFIX, other_home.cache_directory / NULL_SPECTRA_PREFIX
    )
    measure_command("build", directory / "other/adapters", "--home", other_home.directory)
    time_command("compare", "compare", other_home.directory)
    benchmark_weight_commands(directory, zoo_directory)

    settings = Settings(source=str(zoo_directory / "adapters"))
    with closing(LocalEngine()) as engine:
        print(f"  sensor tick: {measure_seconds(lambda: compute_fingerprints(engine, settings)):.2f} s")
    start_time = time.perf_counter()
    with run_server([PROGRAM, "ui", "--home", home.directory], stderr=subprocess.DEVNULL):
        print(f"  ui responds after: {time.perf_counter() - start_time:.1f} s")
    shutil.rmtree(directory)


def benchmark_commands(directory):
    """The latency of whole processes, at the demo's size and at ten times it."""
    for copies in (1, 10):
        benchmark_zoo_size(directory / str(copies), copies)


def benchmark_growth(directory):
    """100 builds of the demo, with another adapter changed before each."""
    measure_command("demo", "--home", directory)
    names = HomeClient(directory).fetch_column("SELECT adapter FROM adapters LIMIT ?", GROWTH_BUILD_COUNT)
    build_seconds = []
    sizes_kb = []
    for seed, name in enumerate(names):
        replace_adapter(directory / "demo", name, seed)
        build_seconds.append(measure_command("build", "--home", directory).seconds)
        sizes_kb.append([measure_disk_usage_kb(directory / path) for path in GROWING_PATHS.values()])
    first_seconds = np.median(build_seconds[:10])
    last_seconds = np.median(build_seconds[-10:])
    print(f"  first ten {first_seconds:.2f} s, last ten {last_seconds:.2f} s: {last_seconds / first_seconds:.2f}x")
    growth_kb = np.subtract(sizes_kb[-1], sizes_kb[0]) / (len(names) - 1)
    descriptions = [f"{label} {size:.0f}" for label, size in zip(GROWING_PATHS, growth_kb, strict=True)]
    print(f"  kB per build: {', '.join(descriptions)}")
