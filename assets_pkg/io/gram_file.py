"""Read a Gram matrix from `.npz`, delimited text or a workbook, and write it as `.npz`."""

import io
import os
import zipfile
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.checks import CheckResult
from assets_pkg._utils.formatting import format_truncated_list
from assets_pkg.analysis.gram import Gram, check_gram
from assets_pkg.errors import InputError, ValidationError
from assets_pkg.io.discovery import is_selected, validate_adapter_count
from assets_pkg.io.gram_precision import estimate_precision, validate_rounding
from assets_pkg.io.gram_table import read_gram_table
from assets_pkg.io.module_filter import ModuleFilter
from assets_pkg.io.spreadsheet import SPREADSHEET_SUFFIXES
from assets_pkg.metrics import Metric, MetricSetting
from catalog.files import write_atomic

GRAM_FILE_SUFFIXES = (".npz", ".csv", ".tsv", ".txt", *SPREADSHEET_SUFFIXES)
MAX_FILE_BYTES = 700_000_000  # 5,000 adapters at full precision
CHECK_ARRAY_NAMES = ("check_names", "check_passed", "check_messages")
SAVE_NPZ_REMEDY = "Save it with np.savez(path, G=gram, names=np.array(names, dtype=str))."
NPZ_READ_ERRORS = (OSError, ValueError, TypeError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error)


class _GramFileContent(NamedTuple):
    names: list[str]
    matrix: Array
    error_bound: float = 0.0
    base_model: str = ""
    source_checks: tuple[CheckResult, ...] = ()
    metric: Metric = "frobenius"


def is_gram_file(source: str) -> bool:
    """Return whether `source` names a local Gram file rather than a directory or a remote location."""
    return source.lower().endswith(GRAM_FILE_SUFFIXES) and "://" not in source and not Path(source).is_dir()


def read_gram_file(path: Path, *, include: Sequence[str] = (), exclude: Sequence[str] = ()) -> Gram:
    """Return the validated, symmetrized Gram in a file. See `parse_gram_file` and `validate_gram`."""
    return validate_gram(parse_gram_file(path, include=include, exclude=exclude), path)


def parse_gram_file(path: Path, *, include: Sequence[str] = (), exclude: Sequence[str] = ()) -> Gram:
    """Return the matrix as it was saved, which may be non-finite, asymmetric or indefinite.

    Args:
        path: An `.npz` archive with the arrays `G` (n, n) and `names` (n,), or a table with names.
        include: If not empty, only adapters that match one of these globs are kept.
        exclude: Adapters that match one of these globs are dropped.

    Raises:
        InputError: The file is unreadable, malformed or rounded too coarsely, or no adapters or too many are selected.
    """
    if path.suffix.lower() == ".npz":
        content = _read_npz(path)
    else:
        content = _GramFileContent(*read_gram_table(path, MAX_FILE_BYTES))
    for name, count in Counter(content.names).items():
        if count > 1 or not name:
            raise InputError(f"{path}: the name {name!r} is empty or repeated. Give each adapter a unique name.")
    selected_indices = np.flatnonzero([is_selected(name, include, exclude) for name in content.names])
    if not len(selected_indices):
        raise InputError(f"{path} contains no adapters selected by `include` and `exclude`. Change those settings.")
    validate_adapter_count(path, len(selected_indices))
    precision = estimate_precision(content.matrix)
    gram = Gram(
        tuple(content.names),
        content.matrix,
        precision,
        content.error_bound,
        content.base_model,
        content.source_checks,
        content.metric,
    ).select(selected_indices)
    # A matrix with source checks was computed from adapters, so it is exact even if its entries are short.
    if not gram.source_checks:
        validate_rounding(path, gram)
    return gram


def validate_gram_file_options(
    path: str | Path, gram: Gram, metric: MetricSetting, module_filter: ModuleFilter
) -> None:
    """Raise InputError if the options ask for something that only the weights could give."""
    if module_filter.is_active:
        raise InputError(
            f"{path} is a Gram file, which has no modules to select. Clear `modules` and `exclude_modules`, as with "
            "--modules '', or use the adapters as the source."
        )
    if metric not in ("auto", gram.metric):
        raise InputError(
            f"{path} is a Gram file of the {gram.metric} metric, and metric={metric!r} needs the weights. "
            "Use --metric auto, or use the adapters as the source."
        )


def validate_gram(gram: Gram, source: str | Path) -> Gram:
    """Return `gram`, symmetrized, if it is finite, symmetric and positive semidefinite up to its precision.

    Args:
        gram: The matrix to validate.
        source: Its origin, for the error message.

    Raises:
        ValidationError: For the first check that fails.
    """
    for check in check_gram(gram):
        if not check.passed:
            raise ValidationError(format_gram_error(source, check), check.name)
    return gram.symmetrize()


def format_gram_error(source: str | Path, check: CheckResult) -> str:
    """Return the error message for a failed result of `check_gram` on the matrix from `source`."""
    return (
        f"Invalid Gram matrix in {source}: {check.message}. "
        "Save the complete matrix of inner products or cosines at full precision."
    )


def validate_output_path(path: Path) -> None:
    """Verify, before a long computation, that `write_gram_file` can write to `path`. Creates its directory."""
    if path.suffix.lower() != ".npz":
        raise InputError(f"Invalid output path {path}: the Gram is written as a NumPy archive. End the name with .npz.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"The output directory {path.parent} is not writable. Choose another directory.")


def write_gram_file(path: Path, gram: Gram) -> None:
    """Atomically write an `.npz` archive with `G`, `names`, `norms`, `error_bound`, `base_model` and `metric`.

    The arrays `check_names`, `check_passed` and `check_messages` have one element for each of `gram.source_checks`.
    """
    buffer = io.BytesIO()
    np.savez(
        buffer,
        G=gram.matrix,
        names=np.array(gram.names),
        norms=gram.norms,
        error_bound=gram.error_bound,
        base_model=gram.base_model,
        metric=gram.metric,
        check_names=np.array([check.name for check in gram.source_checks], dtype=str),
        check_passed=np.array([check.passed for check in gram.source_checks], dtype=bool),
        check_messages=np.array([check.message for check in gram.source_checks], dtype=str),
    )
    write_atomic(path, buffer.getvalue())


def _read_npz(path: Path) -> _GramFileContent:
    try:
        content = _load_npz_arrays(path)
    except InputError:
        raise  # a ValueError, but with its final message
    except NPZ_READ_ERRORS as error:
        cause = "it contains pickled objects, which are never loaded" if "pickle" in str(error) else error
        raise InputError(f"{path} cannot be read: {cause}. {SAVE_NPZ_REMEDY}") from None
    name_count = len(content.names)
    matrix = content.matrix
    if not name_count or matrix.dtype.kind not in "fiu" or matrix.shape != (name_count, name_count):
        raise InputError(
            f"{path}: G has dtype {matrix.dtype} and shape {matrix.shape}, for {name_count} names. "
            f"It must be square and real-valued, with one row per name. {SAVE_NPZ_REMEDY}"
        )
    if not 0 <= content.error_bound < 1:
        raise InputError(
            f"{path}: error_bound is {content.error_bound:g}; expected 0 <= error_bound < 1. {SAVE_NPZ_REMEDY}"
        )
    return content._replace(matrix=matrix.astype(np.float64))


def _load_npz_arrays(path: Path) -> _GramFileContent:
    with zipfile.ZipFile(path) as archive:
        uncompressed_size = sum(entry.file_size for entry in archive.infolist())
    if uncompressed_size > MAX_FILE_BYTES:
        raise InputError(
            f"{path} has {uncompressed_size:,} bytes uncompressed, and the limit is {MAX_FILE_BYTES:,}. "
            f"{SAVE_NPZ_REMEDY}"
        )
    with np.load(path, allow_pickle=False) as arrays:
        if not {"G", "names"} <= set(arrays):
            array_names = format_truncated_list(arrays) or "no arrays"
            raise InputError(f"{path} contains {array_names}; expected the arrays G and names. {SAVE_NPZ_REMEDY}")
        matrix = arrays["G"]
        names = arrays["names"]
        error_bound = float(arrays.get("error_bound", 0.0))
        base_model = str(arrays.get("base_model", ""))
        source_checks = _load_source_checks(path, arrays)
        metric_name = str(arrays.get("metric"))
    # Other programs may store their own description under that name.
    metric: Metric = next((name for name in get_args(Metric) if name == metric_name), "frobenius")
    if names.dtype.kind == "S":
        names = np.strings.decode(names)
    return _GramFileContent(
        np.ravel(names).astype(str).tolist(), matrix, error_bound, base_model, source_checks, metric
    )


def _load_source_checks(path: Path, arrays: Mapping[str, Array]) -> tuple[CheckResult, ...]:
    names, passed_flags, messages = (np.ravel(arrays.get(key, [])).tolist() for key in CHECK_ARRAY_NAMES)
    if not len(names) == len(passed_flags) == len(messages):
        raise InputError(
            f"{path}: the arrays {', '.join(CHECK_ARRAY_NAMES)} have the lengths {len(names)}, {len(passed_flags)} "
            f"and {len(messages)}; expected equal lengths. {SAVE_NPZ_REMEDY}"
        )
    return tuple(
        CheckResult(str(name), bool(passed), str(message))
        for name, passed, message in zip(names, passed_flags, messages, strict=True)
    )
