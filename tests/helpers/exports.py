"""Export a combination of adapters without a build, which saves the time of a Dagster run."""

import numpy as np

from assets_pkg.compute.adapter_index import index_adapters
from assets_pkg.compute.executor import open_executor
from assets_pkg.compute.zoo import hash_adapters
from assets_pkg.config import Settings
from assets_pkg.operations.combination import plan_export, write_merged_adapter


def export_combination(zoo_directory, coefficients, output_directory, rank=None):
    """Write Σ c_i ΔW_i over the adapters in order of name, and return `output_directory`."""
    output_directory.mkdir()
    settings = Settings()
    with open_executor(settings, None) as executor:
        zoo = hash_adapters(executor, index_adapters(executor, str(zoo_directory), settings))
        write_merged_adapter(executor, plan_export(zoo, rank), np.array(coefficients), output_directory)
    return output_directory
