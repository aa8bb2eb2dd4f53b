"""A whole build at the largest supported number of adapters."""

import numpy as np

from tests.benchmarks.timing import measure_command
from tests.helpers.home import HomeClient

ADAPTER_COUNT = 5000
FACTOR_COUNT = 5
MINOR_FACTOR_COUNT = 4
NOISE_RANK = 20_000
NOISE_BLOCK_SIZE = 2000


def write_planted_gram(directory, adapter_count):
    """Write gram.npz and labels.csv: a common mean, five labelled factors, four minor ones and full-rank noise."""
    rng = np.random.default_rng(0)
    factors = np.arange(adapter_count) % FACTOR_COUNT
    keying = rng.choice([-1, 1], adapter_count)
    loadings = 0.12 * rng.standard_normal((adapter_count, FACTOR_COUNT + MINOR_FACTOR_COUNT))
    loadings[np.arange(adapter_count), factors] += 0.45 * keying
    matrix = loadings @ loadings.T + 0.1
    for _ in range(NOISE_RANK // NOISE_BLOCK_SIZE):
        noise = rng.standard_normal((adapter_count, NOISE_BLOCK_SIZE), np.float32)
        matrix += 0.6 / NOISE_RANK * (noise @ noise.T)
    names = [f"adapter{index:04}x" for index in range(adapter_count)]
    np.savez(directory / "gram.npz", G=matrix, names=names)
    rows = [f"{name},F{factor},{sign}" for name, factor, sign in zip(names, factors, keying, strict=True)]
    (directory / "labels.csv").write_text("\n".join(["adapter,factor,keying", *rows]))


def benchmark_largest_zoo(directory, adapter_count=ADAPTER_COUNT):
    """A cold build from the Gram file of 5,000 labelled adapters. The target is 600 s and 6 GB."""
    write_planted_gram(directory, adapter_count)
    home = HomeClient(directory / "home")
    arguments = [directory / "gram.npz", "--labels", directory / "labels.csv", "--home", home.directory]
    print(f"  {adapter_count:,} adapters: {measure_command('build', *arguments)}")
    rows = home.fetch_rows("SELECT asset, seconds FROM assets ORDER BY seconds DESC LIMIT 6")
    print(f"    slowest: {', '.join(f'{asset} {seconds:.0f} s' for asset, seconds in rows)}")
