"""The text that `lora-atlas build` prints when it finishes."""

from assets_pkg._utils.escaping import escape_control_characters
from assets_pkg._utils.formatting import format_count
from assets_pkg.config import format_source
from assets_pkg.report.build_summary import BuildSummary, FactorSummary, SolutionSummary
from assets_pkg.report.findings import format_details, format_headlines

MAX_NAMES_PER_POLE = 3
MAX_LISTED_FACTORS = 12
UNCHANGED_TEMPLATE = (
    "Nothing has changed since build {build_id}, so no new build was recorded. --force runs one anyway."
)


def format_summary(summary: BuildSummary, *, is_new: bool = True) -> list[str]:
    """Return the lines: the headlines, the work done, the source, the details, a table per solution and the checks.

    Args:
        summary: The build.
        is_new: False if the command found this build up to date, and so did no work.
    """
    lines = [
        *format_headlines(summary),
        "",
        _format_work(summary) if is_new else UNCHANGED_TEMPLATE.format(build_id=summary.build.build_id),
        f"Source: {format_source(summary.build.settings.get('source'))}",
        "",
        *format_details(summary),
    ]
    for solution in summary.solutions:
        lines += ["", *_format_solution(solution)]
    lines += ["", *_format_checks(summary)]
    return [escape_control_characters(line) for line in lines]


def _format_work(summary: BuildSummary) -> str:
    new_result_count = sum(not row.reused and not row.absent for row in summary.assets.values())
    pair_count = summary.metrics["gram"].get("pairs_computed", 0)
    pair_count += summary.metrics["similarity"].get("metric_pairs_computed", 0)
    return (
        f"Build {summary.build.build_id}: {format_count(new_result_count, 'new result')}, "
        f"{format_count(pair_count, 'inner product')} computed."
    )


def _format_checks(summary: BuildSummary) -> list[str]:
    if summary.failed_checks:
        lines = ["Failed checks:"]
        lines += [f"  {check.asset}.{check.name}: {check.message}" for check in summary.failed_checks]
    else:
        lines = ["No check failed, but some did not run." if summary.skipped_checks else "Every check passed."]
    lines += [f"Checks not run ({reason}): {', '.join(names)}." for reason, names in summary.skipped_checks.items()]
    return lines


def _format_solution(solution: SolutionSummary) -> list[str]:
    has_match = any(factor.best_match for factor in solution.factors)
    legend = " (factor, closest label and its congruence, poles)" if has_match else ""
    lines = [f"{solution.title}, oblimin, mean communality {solution.row.mean_communality:.3f}{legend}"]
    factors = solution.factors[:MAX_LISTED_FACTORS]
    matches = [_format_best_match(factor) for factor in factors]
    title_width = max(len(factor.title) for factor in factors)
    match_width = max(map(len, matches))
    for factor, match in zip(factors, matches, strict=True):
        columns = [factor.title.ljust(title_width)]
        if match_width:
            columns.append(match.rjust(match_width))
        for sign, pole in (("+", factor.positive_pole), ("-", factor.negative_pole)):
            if pole:
                columns.append(f"{sign} {', '.join(name for name, _ in pole[:MAX_NAMES_PER_POLE])}")
        columns += [f"[{warning}]" for warning in factor.warnings]
        lines.append("  " + "  ".join(columns).rstrip())
    if omitted_count := len(solution.factors) - len(factors):
        lines.append(f"  and {omitted_count} more in the report")
    return lines


def _format_best_match(factor: FactorSummary) -> str:
    return f"{factor.best_match.target} {factor.best_match.congruence:.3f}" if factor.best_match else ""
