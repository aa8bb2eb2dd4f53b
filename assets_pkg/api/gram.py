"""Compute, read and write a Gram matrix, with no home and no Dagster."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from assets_pkg.analysis.gram import Gram
from assets_pkg.api.arguments import (
    PathArgument,
    SourceArgument,
    convert_path,
    convert_strings,
    convert_to_builtins,
    validate_path,
    validate_source_argument,
    validate_type,
)
from assets_pkg.errors import InputError
from assets_pkg.io.gram_file import read_gram_file, validate_gram, validate_output_path, write_gram_file

logger = logging.getLogger("lora_atlas")


def compute_gram(
    source: SourceArgument,
    *,
    metric: str | None = None,
    tolerance: float | None = None,
    engine: str | None = None,
    settings_path: PathArgument | None = None,
    output_path: PathArgument | None = None,
    **settings: object,
) -> Gram:
    """Compute the inner product of every pair of adapters' weight updates.

    Each failed check, such as several initializations of lora_A, is logged as a warning.

    Args:
        source: A directory of adapters, `hf://ORG/REPO[@REVISION][/PATH]` or `modal://VOLUME/PATH`, or a
            list of them; or a Gram file.
        metric: "frobenius", the default, "output", which depends far less on the initialization of lora_A, or
            "activation", which needs `base_model`.
        tolerance: The maximum error of a cosine. The default, 0, is exact.
        engine: "local", "modal" or "dask".
        settings_path: A file like `atlas.toml`. The other arguments take precedence over it.
        output_path: An `.npz` file to write the result to. It is validated before the computation.
        **settings: Any other key of `atlas.toml`, such as `include=["sweep/*"]` or `device="cuda"`.

    Returns:
        The Gram of the n adapters, sorted by name; `matrix` has shape (n, n).

    Raises:
        InputError: If an option or an adapter is invalid, or the adapters are not comparable.
        EngineError: If the engine cannot reach the files or finish the work.
    """
    from assets_pkg.config import collect_overrides, load_settings, validate_source
    from assets_pkg.operations import gram as gram_operation

    validate_source_argument(source)
    validate_path("labels", settings.get("labels"), is_optional=True)
    settings_path = None if settings_path is None else convert_path("settings_path", settings_path)
    output_path = None if output_path is None else convert_path("output_path", output_path)
    if settings_path is not None and not settings_path.is_file():
        raise InputError(f"The settings file {settings_path} does not exist. Check the path.")
    overrides = collect_overrides(source=source, metric=metric, tolerance=tolerance, engine=engine, **settings)
    resolved_settings = load_settings(settings_path, convert_to_builtins(overrides))
    validate_source(resolved_settings)
    if output_path is not None:
        validate_output_path(output_path)
    gram, warnings = gram_operation.compute_gram(resolved_settings)
    for warning in warnings:
        logger.warning(warning)
    if output_path is not None:
        write_gram_file(output_path, gram)
    return gram


def read_gram(path: PathArgument, *, include: Sequence[str] = (), exclude: Sequence[str] = ()) -> Gram:
    """Read and validate a Gram matrix.

    Args:
        path: An `.npz` with `G` and `names`, or a table with names, as delimited text or a workbook.
        include: Globs over the names to keep. By default, all.
        exclude: Globs over the names to leave out.

    Returns:
        The Gram of the n selected adapters, in the file's order; `matrix` has shape (n, n).

    Raises:
        InputError: If the file is unreadable or rounded too coarsely, or the matrix is not finite, symmetric and
            positive semidefinite.
    """
    path = convert_path("path", path)
    if not path.is_file():
        raise InputError(f"The Gram file {path} does not exist. Check the path; for adapters, use compute_gram.")
    return read_gram_file(
        path, include=convert_strings("include", include), exclude=convert_strings("exclude", exclude)
    )


def write_gram(gram: Gram, path: PathArgument) -> None:
    """Write `gram` to an `.npz` file, which `read_gram` and a build accept as a source."""
    gram = convert_gram(gram)
    path = convert_path("path", path)
    validate_output_path(path)
    write_gram_file(path, gram)


def convert_gram(gram: Gram) -> Gram:
    """Return the argument `gram` with a symmetric float64 matrix. A caller can construct a `Gram` from any values.

    Raises:
        InputError: If `gram` is not a valid Gram matrix with one unique name per row.
    """
    validate_type("gram", gram, Gram, "a Gram from compute_gram, read_gram or Gram(names, matrix)")
    names = tuple(map(str, convert_strings("gram.names", gram.names)))
    for name, count in Counter(names).items():
        if count > 1 or not name:
            raise InputError(f"gram.names: the name {name!r} is empty or repeated. Give each adapter a unique name.")
    matrix = np.asarray(gram.matrix)
    if not names or matrix.dtype.kind not in "fiu" or matrix.shape != (len(names), len(names)):
        raise InputError(
            f"gram.matrix has dtype {matrix.dtype} and shape {matrix.shape}, for {len(names)} names; "
            "expected a non-empty square matrix of real numbers, with one row per name."
        )
    return validate_gram(
        replace(gram, names=names, matrix=matrix.astype(np.float64, copy=False)), "the argument `gram`"
    )
