"""Write a direction in weight space as an adapter."""

import os
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import NamedTuple

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.formatting import format_count
from assets_pkg.compute.sharding import compute_module_usage
from assets_pkg.compute.zoo import Zoo
from assets_pkg.errors import InputError
from assets_pkg.home import Home
from assets_pkg.model.dose import Calibration, calibrate_strength, validate_target_kl
from assets_pkg.model.loading import load_language_model
from assets_pkg.model.prompts import DEFAULT_PROMPTS, read_prompts
from assets_pkg.operations.adapter_directory import (
    WrittenAdapter,
    create_directory_atomically,
    describe_adapter,
    validate_output_directory,
    validate_size,
    write_provenance,
)
from assets_pkg.operations.build_adapters import BuildContext, open_current_build
from assets_pkg.operations.combination import (
    ExportPlan,
    SquaredNorms,
    add_tied_factors,
    compute_merged_factors,
    plan_export,
    validate_rank,
    write_factors,
    write_merged_adapter,
)
from assets_pkg.operations.direction_space import load_direction_space
from assets_pkg.operations.failed_checks import select_failed_checks
from assets_pkg.report.build_summary import OUTPUT_METRIC_CAVEAT, BuildSummary, format_bounded_gram_caveat

MIN_STRENGTH = 1e-30
MAX_STRENGTH = 1e6


@dataclass(frozen=True)
class ExportResult(WrittenAdapter):
    """An exported direction. It also has the attributes of `WrittenAdapter`.

    Attributes:
        direction: The name of the direction.
        strength: The signed norm before truncation, in units of the zoo's mean adapter norm over the selected modules.
        strength_range: The least and the greatest projection of the zoo's adapters on the direction, in those units.
        kl_per_token: The KL divergence from the base model in nats, if `target_kl` was given.
    """

    direction: str
    strength: float
    strength_range: tuple[float, float]
    kl_per_token: float | None

    def format_lines(self) -> list[str]:
        """Return the caveats, a description of the adapter and its strength, and the code that loads it."""
        minimum, maximum = self.strength_range
        position = "inside" if minimum <= self.strength <= maximum else "outside"
        lines = [
            *self.caveats,
            self.format_outcome(self.direction),
            f"Strength {self.strength:.3g} is {position} the range of the zoo's own adapters along {self.direction}, "
            f"{minimum:.3g} to {maximum:.3g}.",
        ]
        if self.kl_per_token is not None:
            lines.append(
                f"Its KL from the base model is {self.kl_per_token:.3g} nats per token on the calibration text."
            )
        elif abs(self.strength) > max(0, maximum if self.strength > 0 else -minimum):
            lines[-1] += " It may degrade the model. Choose another --strength, or a dose with --target-kl 0.25."
        return [*lines, *self.loading_lines]


def export_direction(
    home: Home,
    direction: str,
    output_directory: str | os.PathLike[str],
    *,
    rank: int | None = None,
    strength: float | None = None,
    target_kl: float | None = None,
    reverse: bool = False,
    prompts_path: Path | None = None,
    base_model: str | os.PathLike[str] | None = None,
    engine: str | None = None,
) -> ExportResult:
    """Write a direction of the current build as an adapter. The directory is created atomically.

    Args:
        home: The home of the zoo.
        direction: A name in the view `directions`, such as `pc1`, `axis/E` or `centred_k5/1`, or any
            `contrast/COLUMN/A/B`. Only the build's selected modules are written.
        output_directory: A new or empty directory outside the source.
        rank: As for `choose_ranks`.
        strength: The signed norm, in units of the zoo's mean adapter norm. The default is 1.
        target_kl: Instead of `strength`, the dose of what is written, in nats per token.
        reverse: Whether to negate the direction.
        prompts_path: The prompts of the calibration text. By default, built-in ones.
        base_model: Overrides the home's base model, for `target_kl` and for the code that loads the result.
        engine: Overrides the engine in `atlas.toml`.

    Raises:
        InputError: If an argument is invalid, the weights are unavailable or have changed, an exact adapter would be
            too large, the dose is unreachable, or the direction is a component or a factor of a metric that is not
            linear.
    """
    rank = validate_rank(rank)
    _validate_dose_options(strength, target_kl, prompts_path)
    strength = (1.0 if strength is None else float(strength)) * (-1 if reverse else 1)
    output_directory = Path(output_directory)
    with open_current_build(home, engine) as context:
        context.get_source()
        validate_output_directory(output_directory, context.settings.sources)
        summary = context.summary
        space = load_direction_space(context)
        all_coefficients = space.read_coefficients(direction)
        indices = np.flatnonzero(all_coefficients).tolist()
        zoo = space.zoo.select(indices)
        coefficients = all_coefficients[indices]
        if target_kl is None:
            model_name = context.resolve_base_model(base_model)
        else:
            model_name = space.select_base_model(base_model, "--target-kl")
        plan = plan_export(zoo, rank, list(compute_module_usage(space.zoo.adapters)), model_name)
        validate_size(plan, f"export of {direction}")

        with create_directory_atomically(output_directory) as staging_directory:
            calibration = None
            if target_kl is None:
                is_measured = plan.ranks.needs_measurement
                norms = write_merged_adapter(
                    context.executor, plan, strength * coefficients, staging_directory, measures_norm=is_measured
                )
            else:
                dose = _DoseRequest(model_name, target_kl, strength, prompts_path)
                calibration, norms = _write_calibrated(context, plan, rank, coefficients, dose, staging_directory)
                strength = calibration.strength
            if not plan.ranks.needs_measurement:
                norms = SquaredNorms(retained=(strength * space.mean_norm) ** 2)
            adapter = describe_adapter(
                plan,
                norms,
                output_directory,
                select_failed_checks(summary, [direction]),
                base_model=model_name,
                is_causal=calibration is not None,
            )
            result = ExportResult(
                **vars(replace(adapter, caveats=[*_list_build_caveats(summary, plan), *adapter.caveats])),
                direction=direction,
                strength=strength,
                strength_range=space.compute_strength_range(all_coefficients),
                kl_per_token=calibration.kl_per_token if calibration else None,
            )
            details = _describe_direction(result, summary, zoo, strength * coefficients)
            if calibration:
                details["calibration"] = {
                    "target_kl": target_kl and float(target_kl),
                    "base_model": model_name,
                    **calibration.describe_text(),
                }
            write_provenance(staging_directory, result, summary.module_filter, details)
    return result


class _DoseRequest(NamedTuple):
    base_model: str
    target_kl: float
    sign: float
    prompts_path: Path | None


def _write_calibrated(
    context: BuildContext, plan: ExportPlan, rank: int | None, coefficients: Array, dose: _DoseRequest, directory: Path
) -> tuple[Calibration, SquaredNorms]:
    """Calibrate the truncated factors, and write those same factors at the strength found."""
    prompts = read_prompts(dose.prompts_path) if dose.prompts_path else DEFAULT_PROMPTS
    language_model = load_language_model(dose.base_model, context.settings.device, context.executor.engine.hub)
    factors, norms = compute_merged_factors(
        context.executor, plan.zoo, coefficients, rank, measures_norm=plan.ranks.needs_measurement
    )
    model_factors = add_tied_factors(plan.zoo, factors)
    calibration = calibrate_strength(language_model, model_factors, dose.target_kl, dose.sign, prompts=prompts)
    write_factors(plan, factors.items(), directory, calibration.strength)
    return calibration, norms.multiply(calibration.strength)


def _validate_dose_options(strength: object, target_kl: object, prompts_path: Path | None) -> None:
    if strength is not None and not _is_valid_strength(strength):
        raise InputError(
            f"--strength cannot be {strength!r}; expected {MIN_STRENGTH:g} <= abs(strength) < {MAX_STRENGTH:g}. "
            "1 gives the mean adapter norm, and -1 reverses the direction."
        )
    if target_kl is None:
        if prompts_path is not None:
            raise InputError(f"--prompts {prompts_path} is used only by --target-kl. Add --target-kl 0.25, or omit it.")
        return
    if strength is not None:
        raise InputError(
            f"--strength {strength} conflicts with --target-kl {target_kl}, which finds the strength. "
            "Pass only one of them; --reverse selects the negative direction."
        )
    validate_target_kl(target_kl)


def _is_valid_strength(strength: object) -> bool:
    try:
        return isinstance(strength, Real) and MIN_STRENGTH <= abs(float(strength)) < MAX_STRENGTH
    except OverflowError:
        return False


def _list_build_caveats(summary: BuildSummary, plan: ExportPlan) -> list[str]:
    """An export is a signed Frobenius combination of the updates, whichever metric was analysed."""
    caveats = [caveat for caveat in summary.caveats if caveat != OUTPUT_METRIC_CAVEAT]
    if not summary.gram_error_bound and (error_bound := summary.metrics["gram"].get("error_bound")):
        caveats.append(format_bounded_gram_caveat(error_bound))
    if summary.module_filter.is_active:
        caveats.append(
            f"The export has only the build's {format_count(len(plan.ranks.limits), 'selected module')}, "
            "and the strength is in mean norms of that part."
        )
    return caveats


def _describe_direction(
    result: ExportResult, summary: BuildSummary, zoo: Zoo, coefficients: Array
) -> dict[str, object]:
    return {
        "direction": result.direction,
        "strength": result.strength,
        "strength_range": result.strength_range,
        "metric": summary.metric,
        "build_id": summary.build.build_id,
        "directions_version": summary.assets["directions"].version,
        "adapters": [
            {"adapter": name, "content_hash": content_hash, "coefficient": float(coefficient)}
            for name, content_hash, coefficient in zip(zoo.names, zoo.content_hashes, coefficients, strict=True)
        ],
    }
