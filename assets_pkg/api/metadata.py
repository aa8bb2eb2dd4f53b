"""Test a labels file's columns against a Gram matrix in memory. The assets call the same code."""

import logging

from assets_pkg.analysis.gram import Gram
from assets_pkg.analysis.metadata_tests import MetadataTests, run_metadata_tests
from assets_pkg.api.analysis import fit_pca
from assets_pkg.api.arguments import convert_integer, validate_type
from assets_pkg.api.gram import convert_gram
from assets_pkg.io.labels import LabelFile, check_labels_matched, match_labels
from assets_pkg.io.replicates import build_adapter_metadata

logger = logging.getLogger("lora_atlas")


def analyse_metadata(gram: Gram, labels: LabelFile, *, replicate_column: str = "", seed: int = 0) -> MetadataTests:
    """Measure how much of the differences between adapters each column of a labels file explains.

    Args:
        gram: The Gram of the adapters. All-zero adapters are left out.
        labels: From `read_labels`.
        replicate_column: The column whose value replicates share. By default, they are copies, and adapters whose
            names differ only in a seed or a checkpoint. "adapter" makes every adapter independent.
        seed: Seeds the permutations.

    Returns:
        For each column: the variance explained, a permutation p-value, a held-out prediction score, and its R² with
        the leading principal components.

    Raises:
        NotApplicableError: If fewer than two adapters differ.
    """
    gram = convert_gram(gram)
    validate_type("labels", labels, LabelFile, "the LabelFile from read_labels(path)")
    validate_type("replicate_column", replicate_column, str, "a column's heading, as a str")
    seed = convert_integer("seed", seed, minimum=0)
    matched_labels = match_labels(labels, gram.names)
    if not (check := check_labels_matched(matched_labels)).passed:
        logger.warning(check.message)
    metadata = build_adapter_metadata(gram.names, matched_labels, replicate_column, gram.matrix)
    return run_metadata_tests(fit_pca(gram), metadata, seed)
