"""Compute the trajectories of a source without a home or Dagster."""

import logging
from contextlib import suppress

import numpy as np

from assets_pkg.analysis.centring import centre_gram
from assets_pkg.analysis.pca import compute_pca
from assets_pkg.analysis.trajectories import Trajectories
from assets_pkg.compute import trajectories
from assets_pkg.compute.adapter_index import index_adapters
from assets_pkg.compute.executor import open_temporary_executor
from assets_pkg.compute.inner_product_cache import compute_cached_gram
from assets_pkg.compute.similarity import compute_similarity
from assets_pkg.compute.zoo import hash_adapters
from assets_pkg.config import Settings, validate_source
from assets_pkg.errors import NotApplicableError
from assets_pkg.io.gram_file import is_gram_file
from assets_pkg.io.validation import group_by_initialization
from assets_pkg.operations.gram import compute_input_roots
from assets_pkg.report.topics.trajectories import format_skipped_checkpoints

logger = logging.getLogger("lora_atlas")


def compute_source_trajectories(settings: Settings) -> Trajectories:
    """Return what the asset `trajectories` has in a build with `settings`."""
    source = validate_source(settings)
    if is_gram_file(source):
        raise NotApplicableError(trajectories.GRAM_FILE_REASON)
    if not settings.trajectory_checkpoints:
        raise NotApplicableError(trajectories.DISABLED_REASON)
    # The passes share hashes and per-module products through a cache.
    with open_temporary_executor(settings) as executor:
        index = index_adapters(executor, settings.sources, settings)
        zoo = hash_adapters(executor, index).filter_modules(settings.module_filter)
        input_roots, warnings = compute_input_roots(executor, settings, zoo.adapters, zoo.modules)
        zoo = zoo.attach_input_roots(input_roots)
        groups = np.zeros(len(zoo.adapters), int)
        for number, indices in enumerate(group_by_initialization(index.initialization_samples), 1):
            groups[indices] = number

        def measure_runs(checkpoints: trajectories.RunCheckpoints) -> Trajectories:
            trajectories.validate_runs(checkpoints)
            gram, _ = compute_cached_gram(executor, zoo, tolerance=settings.tolerance)
            similarity, _, _ = compute_similarity(executor, zoo, gram.symmetrize(), groups, settings.metric)
            pca = None
            with suppress(NotApplicableError):
                pca = compute_pca(centre_gram(similarity))
            return trajectories.compute_run_trajectories(executor, checkpoints, similarity, pca)

        result = trajectories.process_checkpoints(
            executor, settings.sources, zoo, settings, settings.trajectory_checkpoints, measure_runs
        )
    for line in (*warnings, *format_skipped_checkpoints(result.skipped_checkpoints)):
        logger.warning(line)
    return result
