"""Analyse a Gram matrix in memory, with no home and no Dagster. The assets call the same code."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import replace

from assets_pkg.analysis import parallel_analysis, solution
from assets_pkg.analysis.centring import centre_gram
from assets_pkg.analysis.cosines import CosineMatrix, compute_centred_cosines, compute_uncentred_cosines
from assets_pkg.analysis.extraction import MAX_COMMUNALITIES
from assets_pkg.analysis.gram import Gram
from assets_pkg.analysis.methods import EXTRA_ROTATIONS, Extraction
from assets_pkg.analysis.parallel_analysis import ParallelAnalysisResult
from assets_pkg.analysis.pca import PcaResult, compute_pca
from assets_pkg.analysis.retention import RetentionCounts, collect_retention_counts
from assets_pkg.analysis.solution import FactorSolution
from assets_pkg.api.arguments import (
    PathArgument,
    convert_boolean,
    convert_integer,
    convert_path,
    convert_strings,
    validate_type,
)
from assets_pkg.api.gram import convert_gram
from assets_pkg.errors import ConvergenceWarning, InputError
from assets_pkg.io import labels as label_files
from assets_pkg.io.labels import LabelFile
from assets_pkg.io.replicates import build_adapter_metadata

logger = logging.getLogger("lora_atlas")


def fit_pca(gram: Gram) -> PcaResult:
    """Compute the principal components of the updates from their Gram.

    Args:
        gram: The Gram of the adapters. All-zero adapters are left out.

    Returns:
        The m components above rounding error, for the n remaining adapters: `scores` has shape (n, m), and
        `eigenvalues` and `explained_variance_ratio` have shape (m,).

    Raises:
        NotApplicableError: If fewer than two adapters differ.
    """
    return compute_pca(centre_gram(convert_gram(gram)))


def compute_cosines(gram: Gram, *, centred: bool = False) -> CosineMatrix:
    """Scale a Gram to a unit diagonal.

    Args:
        gram: The Gram of the adapters. All-zero adapters are left out.
        centred: Subtract the mean update from each adapter first.

    Returns:
        The cosines of the n remaining adapters; `matrix` has shape (n, n).
    """
    gram = convert_gram(gram)
    if convert_boolean("centred", centred):
        return compute_centred_cosines(centre_gram(gram))
    return compute_uncentred_cosines(gram)


def run_parallel_analysis(
    cosines: CosineMatrix, *, observation_count: int = 1528, draw_count: int = 500, seed: int = 0
) -> ParallelAnalysisResult:
    """Count the leading eigenvalues that exceed the 95th percentile of noise (Horn's parallel analysis).

    Args:
        cosines: From `compute_cosines`. A build takes its retained k from the centred cosines.
        observation_count: The assumed N. Adapters have no true N, so try several.
        draw_count: Null matrices to draw. More are drawn if the count is within Monte Carlo error.
        seed: Seeds the draws.

    Returns:
        The result for the unreduced spectrum. `retained_count` is k, and `thresholds` has one entry per eigenvalue.
        `count_retained_factors` gives k beside the counts of two rules that need no N.
    """
    validate_type("cosines", cosines, CosineMatrix, "the CosineMatrix from compute_cosines(gram)")
    results = parallel_analysis.run_parallel_analysis(
        cosines,
        cosines.eigenvalues[None],
        convert_integer("observation_count", observation_count, minimum=10, maximum=10**9),
        draw_count=convert_integer("draw_count", draw_count, minimum=20, maximum=20_000),
        seed=convert_integer("seed", seed, minimum=0),
        is_reference=True,
    )
    return results[0]


def count_retained_factors(
    cosines: CosineMatrix, *, observation_count: int = 1528, draw_count: int = 500, seed: int = 0
) -> RetentionCounts:
    """Count the factors by parallel analysis, by Kaiser's rule and by Velicer's MAP.

    The arguments are those of `run_parallel_analysis`, and affect only its count.

    Returns:
        The counts `parallel`, `kaiser` and `map`. The last is None if the rank of `cosines` is below 3.
    """
    result = run_parallel_analysis(cosines, observation_count=observation_count, draw_count=draw_count, seed=seed)
    return collect_retention_counts(cosines, result.retained_count)


def read_labels(path: PathArgument, *, not_targets: Sequence[str] = ("Lexicon",), label_column: str = "") -> LabelFile:
    """Read a CSV, TSV or JSON file with the column adapter and, optionally, factor and keying.

    Args:
        path: The file.
        not_targets: Factors that mean unlabelled.
        label_column: The heading of the column to use as the factor. By default it is `factor`, if there is one.
    """
    validate_type("label_column", label_column, str, "a column heading")
    return label_files.read_labels(
        convert_path("path", path), convert_strings("not_targets", not_targets), label_column
    )


def fit_factor_model(
    cosines: CosineMatrix,
    *,
    factor_count: int | None = None,
    labels: LabelFile | None = None,
    extraction: Extraction = "paf",
    extra_rotations: Sequence[str] = (),
    replicate_column: str = "",
    kaiser: bool = True,
    seed: int = 0,
) -> FactorSolution:
    """Extract factors, and rotate them by varimax, direct oblimin and `extra_rotations`.

    Args:
        cosines: From `compute_cosines`, for n adapters.
        factor_count: k. By default, the number of labelled factors, or 5. For centred cosines and g one-pole groups
            that cover the adapters, it is g − 1, and at least 1.
        labels: From `read_labels`. Each factor is signed toward the labelled factor that it matches best. Keying
            is ignored under the `output` metric.
        extraction: "paf" for principal axis factoring, or "ml" for maximum likelihood.
        extra_rotations: Any of "geomin", "promax" and "target", which become keys of `rotations`. "target" needs
            `labels`, and raises congruence by construction: read it with `target_tests`.
        replicate_column: The column of `labels` whose value replicates share, for `target_tests`. By default, they
            are the adapters whose names differ only in a seed or a checkpoint.
        kaiser: Use Kaiser normalisation in every rotation but "target".
        seed: Seeds the rotations' random starts, and the permutations of `target_tests`.

    Returns:
        The solution. `oblimin.pattern` has shape (n, k), and `oblimin.phi` has shape (k, k).

    Raises:
        NotApplicableError: If the matrix cannot identify `factor_count` factors, or if `extraction` is "ml" and the
            matrix is singular, as a centred one always is.

    Warns:
        ConvergenceWarning: If the communalities did not converge. The last iterate is returned.
    """
    validate_type("cosines", cosines, CosineMatrix, "the CosineMatrix from compute_cosines(gram)")
    if not isinstance(extraction, str) or extraction not in MAX_COMMUNALITIES:
        raise InputError(f"extraction={extraction!r}; expected one of {', '.join(MAX_COMMUNALITIES)}.")
    extra_rotations = convert_strings("extra_rotations", extra_rotations)
    if not set(extra_rotations) <= set(EXTRA_ROTATIONS):
        raise InputError(f"extra_rotations={extra_rotations!r}; expected any of {', '.join(EXTRA_ROTATIONS)}.")
    validate_type("replicate_column", replicate_column, str, "a column's heading, as a str")
    seed = convert_integer("seed", seed, minimum=0)
    checks = []
    matched_labels = None
    targets = None
    if labels is not None:
        validate_type("labels", labels, LabelFile, "the LabelFile from read_labels(path)")
        matched_labels = label_files.match_labels(labels, cosines.names)
        checks.append(label_files.check_labels_matched(matched_labels))
        targets = matched_labels.build_targets(cosines.names)
    if "target" in extra_rotations and not targets:
        raise InputError(
            'extra_rotations has "target", but no adapter is labelled with a factor. Pass labels=read_labels(path), '
            'with a factor column, or remove "target".'
        )
    if factor_count is None:
        factor_count = solution.get_default_factor_count(cosines, targets)
    result = solution.fit_factor_model(
        cosines,
        convert_integer("factor_count", factor_count, minimum=1),
        targets=targets,
        kaiser=convert_boolean("kaiser", kaiser),
        seed=seed,
        extraction=extraction,
        extra_rotations=extra_rotations,
    )
    if result.factor_targets:
        units = build_adapter_metadata(cosines.names, matched_labels, replicate_column, cosines.matrix).unit_indices
        result = replace(result, target_tests=tuple(solution.run_target_tests(result, units, seed)))
    for check in [*checks, *solution.check_solution(result)]:
        if not check.passed and check.name == "converged":
            warnings.warn(check.message, ConvergenceWarning, stacklevel=2)
        elif not check.passed:
            logger.warning(check.message)
    return result
