"""The directory that `export` and `merge` create: its validation, its description and its provenance."""

import json
import logging
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from assets_pkg import __version__
from assets_pkg._utils.formatting import format_byte_count, format_count, format_truncated_list
from assets_pkg.errors import InputError
from assets_pkg.io.adapter_writer import SINGLE_FILE_NAMES
from assets_pkg.io.export_template import list_flattened_convolutions
from assets_pkg.io.loading_code import format_loading_code
from assets_pkg.io.module_filter import ModuleFilter
from assets_pkg.operations.combination import ExportPlan, SquaredNorms
from assets_pkg.operations.failed_checks import FailedCheck, collect_ignored_tensors

MAX_EXACT_BYTES = 2e9
VLLM_DEFAULT_MAX_RANK = 16
# The values of vLLM's `max_lora_rank` above its default.
VLLM_MAX_RANK_CHOICES = (32, 64, 128, 256, 320, 512)
PROVENANCE_FILE = "provenance.json"

logger = logging.getLogger("lora_atlas")


@dataclass(frozen=True)
class WrittenAdapter:
    """A linear combination of updates that was written as a LoRA.

    Attributes:
        output_directory: The directory that contains the adapter and `provenance.json`.
        is_exact: Whether the whole update was written, without a rank limit.
        rank: The largest rank of any module.
        norm: The Frobenius norm of the whole update.
        retained_norm_share: The norm of what was written, divided by `norm`.
        omitted_norms: The norm of each changed tensor that a LoRA cannot hold, such as a bias, largest first.
        caveats: The sentences that must accompany the adapter.
        failed_checks: The failed checks that bear on it.
        ignored_tensors: The keys of the trained tensors that were not read, and so are not in `norm`, by adapter.
        loading_lines: A heading, and the lines of Python that load the adapter.
    """

    output_directory: Path
    is_exact: bool
    rank: int
    norm: float
    retained_norm_share: float
    omitted_norms: dict[str, float]
    caveats: list[str]
    failed_checks: list[FailedCheck]
    ignored_tensors: dict[str, list[str]]
    loading_lines: list[str]

    def format_outcome(self, subject: str) -> str:
        """Return the sentence that says where `subject` was written, at which rank, and how accurately."""
        if self.is_exact:
            accuracy = f"exact, with norm {self.norm:.4g}"
        else:
            accuracy = f"{self.retained_norm_share:.2%} of its norm of {self.norm:.4g} retained"
        return f"Wrote {subject} to {self.output_directory}: rank {self.rank:,}, {accuracy}."


def validate_output_directory(directory: Path, sources: Sequence[str]) -> None:
    """Raise InputError unless `directory` can be created, or is empty, and is outside every source."""
    is_occupied = directory.exists() and (not directory.is_dir() or any(directory.iterdir()))
    if is_occupied or directory.resolve() == Path.cwd():
        raise InputError(
            f"The output directory {directory} is in use, and is never overwritten. Pass a new or empty directory "
            "other than the working directory."
        )
    for source in sources:
        if directory.resolve().is_relative_to(Path(source).resolve()):
            raise InputError(
                f"The output directory {directory} is inside the source {source}, so the export would join the zoo. "
                "Pass a directory outside the source."
            )
    for parent in directory.parents:
        if parent.is_file():
            raise InputError(
                f"The output directory {directory} cannot be created, because {parent} is a file. Pass another path."
            )


def validate_size(plan: ExportPlan, subject: str) -> None:
    """Log the size of the adapter. Raise InputError if it exceeds MAX_EXACT_BYTES for want of a rank limit."""
    writer = plan.writer
    description = f"{subject} at rank {writer.max_rank:,} takes {format_byte_count(writer.byte_count)}"
    if plan.ranks.has_exact_modules and writer.byte_count > MAX_EXACT_BYTES:
        raise InputError(
            f"The exact {description}; expected at most {format_byte_count(MAX_EXACT_BYTES)}. "
            "Pass --rank, such as --rank 64, for the best truncation."
        )
    logger.info("The %s.", description)


def describe_adapter(
    plan: ExportPlan,
    norms: SquaredNorms,
    output_directory: Path,
    failed_checks: list[FailedCheck],
    *,
    base_model: str,
    is_causal: bool = False,
) -> WrittenAdapter:
    """Return the description of what `plan` wrote. `base_model` and `is_causal` are as for `format_loading_code`."""
    writer = plan.writer
    omitted_norms = {
        name: norms.omitted[name] ** 0.5 for name in sorted(norms.omitted, key=norms.omitted.__getitem__, reverse=True)
    }
    caveats = [check.format_line() for check in failed_checks]
    if default_rank := plan.ranks.default_rank:
        caveats.append(
            f"Not all of these updates are LoRAs, so {format_count(plan.ranks.truncated_count, 'module')} got the best "
            f"approximation of rank {default_rank:,}. --rank sets another."
        )
    if omitted_norms:
        omitted_share = (sum(norms.omitted.values()) / norms.total) ** 0.5
        caveats.append(
            f"A LoRA cannot hold the change in {format_count(len(omitted_norms), 'tensor')}, whose norm is "
            f"{100 * omitted_share:.3g}% of the whole and counts as lost: {format_truncated_list(omitted_norms)}."
        )
    if convolution_names := list_flattened_convolutions(writer.template):
        caveats.append(
            f"The adapters do not record the kernel size of {format_count(len(convolution_names), 'convolution')} "
            f"({format_truncated_list(convolution_names, 3)}), so the factors are 2-D and PEFT cannot load them. "
            "Pass --base-model to `merge` or `build`, which then reads the kernel size from it."
        )
    for name, module in writer.template.modules.items():
        if module.tied_module:
            caveats.append(
                f"{module.tied_module} is tied to {name}, and both have the update. Use the adapter unmerged: PEFT's "
                "merge_and_unload would add it to their shared weight twice."
            )
    if writer.template.format not in SINGLE_FILE_NAMES and writer.max_rank > VLLM_DEFAULT_MAX_RANK:
        caveats.append(_format_vllm_caveat(writer.max_rank))
    return WrittenAdapter(
        output_directory=output_directory,
        is_exact=not (plan.ranks.truncated_count or omitted_norms),
        rank=writer.max_rank,
        norm=norms.total**0.5,
        retained_norm_share=(norms.retained / norms.total) ** 0.5,
        omitted_norms=omitted_norms,
        caveats=caveats,
        failed_checks=failed_checks,
        ignored_tensors=collect_ignored_tensors(plan.zoo.adapters),
        loading_lines=format_loading_code(writer.template, output_directory, base_model, is_causal=is_causal),
    )


def write_provenance(
    directory: Path, adapter: WrittenAdapter, module_filter: ModuleFilter, details: Mapping[str, object]
) -> None:
    """Write `provenance.json`, with the entries that every adapter has, followed by `details`."""
    provenance = {
        "exact": adapter.is_exact,
        "rank": adapter.rank,
        "norm": adapter.norm,
        "share_kept": adapter.retained_norm_share,
        "omitted_norms": adapter.omitted_norms,
        "modules": list(module_filter.include),
        "exclude_modules": list(module_filter.exclude),
        "release": __version__,
        "notes": adapter.caveats,
        "failed_checks": [check._asdict() for check in adapter.failed_checks],
        "ignored_tensors": adapter.ignored_tensors,
        **details,
    }
    (directory / PROVENANCE_FILE).write_text(json.dumps(provenance, indent=2) + "\n")


@contextmanager
def create_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield a hidden sibling of `directory`, which is renamed to it on success and removed otherwise."""
    staging_directory = directory.absolute().with_name(f".{directory.name}.{secrets.token_hex(4)}.partial")
    staging_directory.mkdir(parents=True)
    try:
        yield staging_directory
        staging_directory.rename(directory)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _format_vllm_caveat(rank: int) -> str:
    max_lora_rank = next((choice for choice in VLLM_MAX_RANK_CHOICES if choice >= rank), None)
    if max_lora_rank is None:
        return f"vLLM cannot serve rank {rank:,}. For vLLM, export with --rank {VLLM_MAX_RANK_CHOICES[-1]} or less."
    return f"vLLM serves rank {rank} only with --max-lora-rank {max_lora_rank}; its default is {VLLM_DEFAULT_MAX_RANK}."
