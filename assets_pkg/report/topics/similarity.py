"""What was analysed: the adapters, the modules and the metric, with the measurement that chose it."""

from assets_pkg._utils.formatting import format_count, format_truncated_list
from assets_pkg.analysis.initialization_effect import MAX_DOMINATED_RATIO
from assets_pkg.io.ignored_files import format_ignored_files
from assets_pkg.io.synthetic import SYNTHETIC_NOTICE
from assets_pkg.metrics import is_linear_metric
from assets_pkg.report.build_summary import OUTPUT_METRIC_CAVEAT, BuildSummary
from catalog.rows.inputs import IgnoredFileRow
from catalog.rows.pca import InitializationEffectRow, PcaComponentRow

ACTIVATION_METRIC_DESCRIPTION = (
    "The activation metric compares how the updates change each module's output, on the leading directions of its "
    "input in the base model. It ignores any change on other inputs."
)


def format_headlines(summary: BuildSummary) -> list[str]:
    """Return at most three lines: the zoo, and the effect of initialization with the choice of metric."""
    lines = []
    if summary.has_result("gram") and summary.adapters:
        lines.append(_format_zoo_size(summary))
    if summary.is_synthetic:
        lines = [" ".join([SYNTHETIC_NOTICE, *lines])]
    for effect in summary.build.read_rows(InitializationEffectRow):
        lines += [_format_initialization_effect(effect), _format_metric_choice(summary, effect)]
    return lines


def format_details(summary: BuildSummary) -> list[str]:
    """Return the evidence for the metric, its limits, the ignored files and the leading components."""
    lines = [_format_nearest_cosines(effect) for effect in summary.build.read_rows(InitializationEffectRow)]
    if not is_linear_metric(summary.metric):
        lines.append(f"{OUTPUT_METRIC_CAVEAT} Group means, contrasts and label axes can be exported.")
    if summary.metric == "activation":
        lines.append(ACTIVATION_METRIC_DESCRIPTION)
    if ignored_files := summary.build.read_rows(IgnoredFileRow):
        lines.append(f"{format_ignored_files(ignored_files)} The view `ignored_files` lists them.")
    if components := summary.build.read_rows(PcaComponentRow, limit=3):
        shares = ", ".join(f"{row.variance_share:.1%}" for row in components)
        lines.append(f"The leading principal components explain {shares} of the variance between adapters.")
    return lines


def _format_zoo_size(summary: BuildSummary) -> str:
    size = format_count(len(summary.adapters), "adapter")
    module_filter = summary.module_filter
    if module_count := summary.metrics["adapters"].get("modules"):
        selected_count = summary.metrics["gram"].get("selected_modules")
        prefix = f"{selected_count:,.0f} of " if selected_count else ""
        size += f" over {prefix}{format_count(module_count, 'module')}"
    if module_filter.is_active:
        size += f" ({format_truncated_list([*module_filter.include, *(f'not {g}' for g in module_filter.exclude)])})"
    line = f"{size}, analysed from {summary.gram_description}"
    if unused_count := summary.metrics["similarity"].get("unused_modules"):
        line += f", which ignores {format_count(unused_count, 'module')} that the base model never ran"
    return f"{line}."


def _format_initialization_effect(effect: InitializationEffectRow) -> str:
    if effect.within_cosine is None:
        return (
            f"No two adapters share an initialization of lora_A (seed). The mean Frobenius |cosine| between them is "
            f"{effect.between_cosine:.3f}; without such pairs, the seeds' share of the variance cannot be measured."
        )
    return (
        f"lora_A has {effect.group_count} initializations (seeds): the mean Frobenius |cosine| is "
        f"{effect.within_cosine:.3f} within them and {effect.between_cosine:.3f} between them, and they explain "
        f"{effect.variance_share:.0%} of the Frobenius variance ({effect.chance_share:.0%} by chance)."
    )


def has_incomparable_minority(summary: BuildSummary, effect: InitializationEffectRow) -> bool:
    """Return whether initialization hides the similarity of some adapters, but of too few to change the metric."""
    is_hidden = effect.nearest_between < MAX_DOMINATED_RATIO * effect.nearest_reference
    return summary.metric == "frobenius" and is_hidden and not (effect.dominates or effect.is_reference_output)


def _format_metric_choice(summary: BuildSummary, effect: InitializationEffectRow) -> str:
    if has_incomparable_minority(summary, effect):
        names = format_truncated_list((row.adapter for row in summary.adapters if (row.start_group or 0) > 1), 3)
        return f"Another initialization misplaces {names} on this Frobenius map. Use --metric output, or `exclude`."
    if summary.metric == "frobenius" and effect.dominates:
        return (
            "Initialization dominates these Frobenius results. Use --metric auto for a map that depends far less on it."
        )
    if summary.metric == "frobenius":
        return "Initialization does not dominate, so the metric is `frobenius`."
    reason = "dominates, and the metric is" if effect.dominates else "does not dominate, but the metric is set to"
    return (
        f"Initialization {reason} `{summary.metric}`, which depends far less on it. --metric frobenius overrides that."
    )


def _format_nearest_cosines(effect: InitializationEffectRow) -> str:
    reference = "above chance under the `output` metric" if effect.is_reference_output else "with one of its own"
    return (
        f"An adapter's largest Frobenius |cosine| with one of another initialization is typically "
        f"{effect.nearest_between:.3f}, against {effect.nearest_reference:.3f} {reference}."
    )
