"""Steer the base model along a direction of the current build, and record what it does."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.formatting import format_truncated_list
from assets_pkg.errors import InputError
from assets_pkg.home import Home
from assets_pkg.kernels.merge import LowRankFactors
from assets_pkg.model.loading import load_language_model
from assets_pkg.model.steering import DoseResult, is_looping, run_doses
from assets_pkg.operations.adapter_directory import MAX_EXACT_BYTES
from assets_pkg.operations.build_adapters import open_current_build
from assets_pkg.operations.combination import (
    SquaredNorms,
    add_tied_factors,
    choose_ranks,
    compute_merged_factors,
)
from assets_pkg.operations.direction_space import MIN_RELATIVE_NORM, DirectionSpace, load_direction_space
from assets_pkg.operations.export import MAX_STRENGTH
from assets_pkg.operations.failed_checks import select_failed_checks
from assets_pkg.operations.zoo_alignment import select_summed_modules
from assets_pkg.report.build_summary import BuildSummary
from assets_pkg.report.page import render_report
from assets_pkg.report.topics.steering import format_degeneracy
from catalog.files import write_atomic
from catalog.publishing import Catalog
from catalog.reading import BuildReader
from catalog.recording import insert_rows
from catalog.rows.steering import SteeringRow, TranscriptRow
from catalog.steering import carry_steering_forward, delete_steering
from catalog.tables import Columns

# The rank of an update whose exact factors would exceed MAX_EXACT_BYTES.
FALLBACK_RANK = 64
NO_CONTROL_CAVEAT = "There is no control: the zoo spans no other direction."


@dataclass(frozen=True)
class SteeringResult:
    """A steering run.

    Attributes:
        direction: The name of the direction.
        doses: The rows of the view `steering`, sorted by dose, each before its control.
        transcripts: The rows of the view `steering_transcripts`.
        caveats: The sentences that must accompany the results.
        report_path: The rewritten report.
    """

    direction: str
    doses: list[SteeringRow]
    transcripts: list[TranscriptRow]
    caveats: list[str]
    report_path: Path

    def format_lines(self) -> list[str]:
        """Return the caveats, a table of the doses, and the path of the report."""
        lines = [*self.caveats, f"{'':9}  {'strength':>9}  {'KL/token':>9}  loop  cut off"]
        for row in self.doses:
            label = "  control" if row.is_control else "direction" if row.dose else "base"
            lines.append(
                f"{label:9}  {row.strength:9.3g}  {row.kl_per_token:9.3g}  {row.loop_share:4.0%}  "
                f"{row.cut_off_share:7.0%}{'  degenerate' if row.is_degenerate else ''}"
            )
        return [*lines, format_degeneracy(self.doses), f"Report, with the transcripts: {self.report_path}"]


def steer_model(
    home: Home,
    direction: str,
    *,
    prompts: Sequence[str],
    strengths: Sequence[float] | None,
    base_model: str | None,
    max_token_count: int,
    rank: int | None,
    seed: int,
    engine: str | None,
) -> SteeringResult:
    """Run the doses, replace any earlier run of `direction` in the catalogue, and rewrite the report.

    `AtlasHome.steer_model` describes the arguments.
    """
    strengths = None if strengths is None else _select_strengths(strengths)
    with open_current_build(home, engine) as context:
        summary = context.summary
        space = load_direction_space(context)
        coefficients = space.read_coefficients(direction)
        base_model = space.select_base_model(base_model, "Steering")
        language_model = load_language_model(base_model, context.settings.device, context.executor.engine.hub)
        factors, norms = _compute_factors(space, coefficients, rank)
        control_coefficients = draw_control(space.frobenius_gram, coefficients, seed)
        control_factors = None
        if control_coefficients is not None:
            control_factors, _ = _compute_factors(space, control_coefficients, rank)
        caveats = [
            *(check.format_line() for check in select_failed_checks(summary, [direction])),
            *_list_truncation_caveats(direction, _get_max_rank(factors), norms, space.mean_norm),
            *([] if control_factors else [NO_CONTROL_CAVEAT]),
        ]
        build_id = context.build_id
        version = summary.assets["directions"].version

    results, omissions = run_doses(
        language_model,
        factors,
        control_factors,
        prompts,
        strengths=strengths,
        max_token_count=max_token_count,
        seed=seed,
    )
    doses = []
    transcripts = []
    for result in results:
        rows = _create_transcript_rows(direction, prompts, result)
        loop_share = sum(row.is_looping for row in rows) / len(rows)
        applied_factors = control_factors if result.is_control else factors
        doses.append(
            SteeringRow(
                direction=direction,
                dose=result.dose,
                is_control=result.is_control,
                strength=result.strength,
                kl_per_token=result.kl_per_token,
                loop_share=loop_share,
                cut_off_share=sum(row.is_cut_off for row in rows) / len(rows),
                is_degenerate=loop_share > 0.5,
                base_model=base_model,
                rank=_get_max_rank(applied_factors) if applied_factors and result.dose else 0,
                max_tokens=max_token_count,
                seed=seed,
            )
        )
        transcripts += rows
    steering = SteeringResult(direction, doses, transcripts, [*caveats, *omissions], home.report_path)
    record_steering(home, steering, build_id=build_id, version=version)
    return steering


def draw_control(gram: Array, coefficients: Array, seed: int) -> Array | None:
    """Return the coefficients of a random update that is orthogonal to a direction and has its norm.

    Args:
        gram: The (n, n) Frobenius inner products of non-zero adapters.
        coefficients: The direction, shape (n,).
        seed: Seeds one standard normal weight for each adapter at unit norm.

    Returns:
        Shape (n,), or None if every adapter is a multiple of the direction.
    """
    norms = np.sqrt(gram.diagonal())
    products = gram @ coefficients
    squared_norm = float(products @ coefficients)
    control = np.random.default_rng(seed).standard_normal(len(gram)) / norms
    draw_norm = float(np.linalg.norm(control * norms))
    control -= (products @ control) / squared_norm * coefficients
    control_norm = max(0.0, float(control @ gram @ control)) ** 0.5
    if control_norm <= 2 * MIN_RELATIVE_NORM * draw_norm:
        return None
    return np.asarray(control * squared_norm**0.5 / control_norm)


def record_steering(home: Home, result: SteeringResult, *, build_id: int, version: str) -> None:
    """Store `result` under the `directions` version of the steered build, and rewrite the report."""
    with Catalog(home.directory).open_draft() as connection:
        delete_steering(connection, version, result.direction)
        insert_rows(connection, "steering", _convert_to_columns(result.doses), version=version)
        insert_rows(connection, "steering_transcripts", _convert_to_columns(result.transcripts), version=version)
        build = BuildReader.open(connection)
        # A build may have finished while the model ran.
        carry_steering_forward(connection, build_id, build.build_id, [result.direction])
        html = render_report(BuildSummary(build, home.figure_cache_directory))
    write_atomic(home.report_path, html.encode())


def _select_strengths(strengths: Sequence[float]) -> list[float]:
    """Return the distinct non-zero strengths. The base model is run in any case."""
    if not any(strengths) or not all(abs(strength) < MAX_STRENGTH for strength in strengths):
        raise InputError(
            f"--strengths cannot be {list(strengths)}; expected numbers with abs(strength) < {MAX_STRENGTH:g}, not all "
            "0. Omit it for strengths that are calibrated on the model."
        )
    return sorted(set(strengths) - {0})


def _compute_factors(
    space: DirectionSpace, coefficients: Array, rank: int | None
) -> tuple[dict[str, LowRankFactors], SquaredNorms]:
    """Return the update that an export would apply, and the parts of the norm that it leaves out."""
    indices = np.flatnonzero(coefficients).tolist()
    zoo = space.zoo.select(indices)
    costs = choose_ranks(select_summed_modules(zoo), rank).costs
    if rank is None and sum(cost.result_bytes for cost in costs.values()) > MAX_EXACT_BYTES:
        rank = FALLBACK_RANK
    factors, norms = compute_merged_factors(space.context.executor, zoo, coefficients[indices], rank)
    return add_tied_factors(zoo, factors), norms


def _get_max_rank(factors: Mapping[str, LowRankFactors]) -> int:
    return max(module.rank for module in factors.values())


def _list_truncation_caveats(direction: str, rank: int, norms: SquaredNorms, full_norm: float) -> list[str]:
    lost_share = (norms.truncated + sum(norms.omitted.values())) / full_norm**2
    retained_share = math.sqrt(max(0.0, 1 - lost_share))
    if retained_share > 0.9999:
        return []
    omission = f", without {format_truncated_list(norms.omitted, 3)}" if norms.omitted else ""
    return [
        f"{direction} is applied as a LoRA of rank {rank:,}{omission}: {retained_share:.2%} of its norm is retained."
    ]


def _create_transcript_rows(direction: str, prompts: Sequence[str], result: DoseResult) -> list[TranscriptRow]:
    return [
        TranscriptRow(
            direction=direction,
            dose=result.dose,
            is_control=result.is_control,
            strength=result.strength,
            prompt_number=index + 1,
            prompt=prompt,
            response=response,
            is_looping=is_looping(response),
            is_cut_off=sample.is_cut_off,
            prompt_tokens=sample.prompt_tokens,
            response_tokens=sample.response_tokens,
        )
        for index, (prompt, sample, response) in enumerate(zip(prompts, result.samples, result.responses, strict=True))
    ]


def _convert_to_columns(rows: Sequence[NamedTuple]) -> Columns:
    """A list becomes JSON text, which DuckDB casts to the column's type. Fixed-width strings would lose a final NUL."""
    columns = {}
    for name, values in zip(rows[0]._fields, zip(*rows, strict=True), strict=True):
        cells = [json.dumps(value) if isinstance(value, list) else value for value in values]
        columns[name] = np.array(cells, object if isinstance(cells[0], str) else None)
    return columns
