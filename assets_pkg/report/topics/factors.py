"""The findings of the factor analysis."""

from assets_pkg._utils.formatting import format_count, format_truncated_list
from assets_pkg.analysis.congruence import FAIR_CONGRUENCE
from assets_pkg.analysis.significance import SIGNIFICANCE_LEVEL
from assets_pkg.report.build_summary import BuildSummary, SolutionSummary
from catalog.rows.factors import ParallelAnalysisRow, PolarityTestRow, SpanCongruenceRow

MAX_LISTED_TARGETS = 10


def format_headlines(summary: BuildSummary) -> list[str]:
    """Return at most one line: the retained k, and whether the factors reproduce the labels."""
    sentences = []
    if summary.has_result("parallel_centred"):
        metrics = summary.metrics["parallel_centred"]
        sentence = f"Factor analysis finds {format_count(metrics['retained_k'], 'shared pattern')}"
        alternatives = []
        if metrics["most_k"] > metrics["least_k"]:
            alternatives.append(f"{metrics['least_k']:.0f} to {metrics['most_k']:.0f} at other noise levels")
        if other_counts := _format_other_counts(metrics):
            alternatives.append(other_counts)
        if alternatives:
            sentence += f" ({'; '.join(alternatives)})"
        sentences.append(f"{sentence}.")
    if solutions := _list_testable_solutions(summary):
        sentences.append(_format_label_verdict(solutions))
    return [" ".join(sentences)] if sentences else []


def format_details(summary: BuildSummary) -> list[str]:
    """Return the labelled factors, the retained k, and how well each solution reproduces the labels."""
    findings = []
    if summary.metrics["labels"].get("labelled"):
        findings.append(_format_labels(summary))
    if summary.has_result("parallel_centred"):
        findings.append(_format_retention(summary))
    if summary.has_result("effective_n"):
        findings.append(_format_effective_n(summary))
    if any(solution.best_congruences for solution in summary.solutions):
        findings.append(
            "A solution is a set of factors, named for its cosines (centred: minus the mean update) and its size. "
            "Congruence is the cosine between a factor's weights on the adapters and those that a label predicts."
        )
    for solution in summary.solutions:
        if _get_keyed_congruences(solution):
            findings.append(_format_congruences(solution))
        if solution.span_congruences:
            findings.append(_format_span_congruences(solution))
    tracking_factors = [
        f"{solution.row.solution}/{factor.number}"
        for solution in summary.solutions
        for factor in solution.factors
        if factor.tracked_initialization
    ]
    if tracking_factors:
        findings.append(f"Factors that track the initialization of lora_A: {format_truncated_list(tracking_factors)}.")
    if summary.metrics["significance"].get("polarity_tests"):
        findings.append(_format_polarity(summary))
    if _lacks_rotation_targets(summary):
        findings.append("Absent (no adapter is labelled with a factor; pass --labels): the target rotation.")
    return findings


def format_plain_verdict(summary: BuildSummary) -> list[str]:
    """Return at most one sentence on whether the factors reproduce the labels, without the name of a solution."""
    solutions = _list_testable_solutions(summary)
    if not solutions:
        return []
    best_solution = max(solutions, key=_count_reproduced_targets)
    if _count_reproduced_targets(best_solution):
        fit = format_count(best_solution.row.k, "factor") + ("" if best_solution.row.converged else " (not converged)")
        return [f"A fit of {fit} {_format_reproduction(best_solution)}."]
    if all(map(_list_inconclusive_groups, solutions)):
        return ["There are too few independent adapters to tell whether factors recover the labels."]
    congruences = [(value, target) for item in solutions for target, value in _get_keyed_congruences(item).items()]
    if not congruences:
        return ["The factors do not reproduce the labels."]
    value, target = max(congruences)
    return [
        f"No factor reproduces a label: the best match, with “{target}”, scores {value:.3f}, and {FAIR_CONGRUENCE} "
        "is required."
    ]


def _list_testable_solutions(summary: BuildSummary) -> list[SolutionSummary]:
    return [item for item in summary.solutions if item.span_congruences or _get_keyed_congruences(item)]


def _lacks_rotation_targets(summary: BuildSummary) -> bool:
    if not summary.solutions or any(solution.best_congruences for solution in summary.solutions):
        return False
    return "target" in summary.build.settings.get("extra_rotations", ())


def _format_other_counts(metrics: dict[str, float]) -> str:
    """Return the counts of the rules that need no N, or "" if the build has none."""
    rules = {"map_k": "the MAP rule", "kaiser_k": "Kaiser's rule"}
    return ", ".join(f"{metrics[name]:.0f} by {rule}" for name, rule in rules.items() if name in metrics)


def _format_polarity(summary: BuildSummary) -> str:
    rows = summary.build.read_rows(PolarityTestRow, statistic="within_gap")
    suffixes = {"raw": "", "residual": " without the leading component"}
    gaps = ", and ".join(f"{row.value:.3f}{suffixes[row.variant]} (p = {row.p_value:.4f})" for row in rows)
    return f"Within a label, the mean cosine of adapters of the same pole minus that of opposite poles is {gaps}."


def _get_keyed_congruences(solution: SolutionSummary) -> dict[str, float]:
    """Return the best congruences of the targets that one factor can match. Without Eval, all have one pole."""
    if not solution.has_eval:
        return {}
    return {
        target: value for target, value in solution.best_congruences.items() if target not in solution.span_congruences
    }


def _is_group_reproduced(row: SpanCongruenceRow) -> bool:
    """Permuted labels must fail the threshold. They pass it when k is near the number of independent units."""
    return row.chance_congruence < FAIR_CONGRUENCE <= row.span_congruence and row.p_value <= SIGNIFICANCE_LEVEL


def _list_reproduced_groups(solution: SolutionSummary) -> list[str]:
    return [target for target, row in solution.span_congruences.items() if _is_group_reproduced(row)]


def _list_inconclusive_groups(solution: SolutionSummary) -> list[str]:
    """Return the one-pole targets that reach the threshold where permuted labels can too."""
    return [
        target
        for target, row in solution.span_congruences.items()
        if row.span_congruence >= FAIR_CONGRUENCE and not _is_group_reproduced(row)
    ]


def _count_reproduced_targets(solution: SolutionSummary) -> int:
    keyed_count = sum(value >= FAIR_CONGRUENCE for value in _get_keyed_congruences(solution).values())
    return keyed_count + len(_list_reproduced_groups(solution))


def _format_label_verdict(solutions: list[SolutionSummary]) -> str:
    best_solution = max(solutions, key=_count_reproduced_targets)
    if _count_reproduced_targets(best_solution):
        return f"Its solution {best_solution.title} {_format_reproduction(best_solution)}."
    if all(map(_list_inconclusive_groups, solutions)):
        return "There are too few independent adapters to tell whether it recovers the labels."
    return "The labels are not reproduced."


def _format_reproduction(solution: SolutionSummary) -> str:
    target_count = len(solution.best_congruences)
    reproduced_count = _count_reproduced_targets(solution)
    scope = "every label" if reproduced_count == target_count else f"{reproduced_count} of {target_count} labels"
    is_tracking = any(factor.tracked_initialization for factor in solution.factors)
    return f"reproduces {scope}{', but it also tracks seeds' if is_tracking else ''}"


def _format_labels(summary: BuildSummary) -> str:
    labelled_count = format_count(summary.metrics["labels"]["labelled"], "adapter")
    target_count = format_count(summary.metrics["labels"]["targets"], "factor")
    text = f"Labels assign {labelled_count} to {target_count}."
    if unit_count := summary.metrics["significance"].get("independent_units"):
        text += f" Their tests permute {format_count(unit_count, 'independent unit')}."
    return text


def _format_retention(summary: BuildSummary) -> str:
    metrics = summary.metrics["parallel_centred"]
    rows = summary.build.read_rows(ParallelAnalysisRow, order_by="n_obs", matrix="centred")
    retained_range = f"{metrics['least_k']:.0f}"
    if metrics["most_k"] > metrics["least_k"]:
        retained_range += f" to {metrics['most_k']:.0f}"
    text = (
        f"Parallel analysis retains {format_count(metrics['retained_k'], 'factor')} at the assumed N of "
        f"{metrics['reference_n']:,.0f}, and {retained_range} for N from {rows[0].n_obs:,} to {rows[-1].n_obs:,}. "
        "N is how many independent numbers an update is taken to hold; adapters have no true N."
    )
    if not metrics["decided"]:
        text += f" The deciding margin, {metrics['margin']:.4f}, is within the Monte Carlo error."
    if other_counts := _format_other_counts(metrics):
        text += f" Without assuming an N, the count is {other_counts}."
    return text


def _format_effective_n(summary: BuildSummary) -> str:
    metrics = summary.metrics["effective_n"]
    if metrics["effective_n"] < 1:
        return "Random halves of the modules disagree too much to estimate N."
    return (
        f"The split-half estimate of N, from random halves of the modules, is {metrics['effective_n']:,.0f}, which "
        f"retains {metrics['k_at_effective_n']:.0f}. It does not detect noise that all modules share."
    )


def _format_congruences(solution: SolutionSummary) -> str:
    congruences = _get_keyed_congruences(solution)
    noun = "two-pole labelled factor" if solution.span_congruences else "labelled factor"
    details = format_truncated_list(
        (f"{target} {value:.3f}" for target, value in congruences.items()), MAX_LISTED_TARGETS
    )
    reproduced_targets = [target for target, value in congruences.items() if value >= FAIR_CONGRUENCE]
    if not reproduced_targets:
        return (
            f"In {solution.title}, no {noun} reaches the threshold of {FAIR_CONGRUENCE} for a fair "
            f"congruence: {details}."
        )
    if len(reproduced_targets) == len(congruences):
        scope = f"every {noun}"
    else:
        scope = f"only {format_truncated_list(reproduced_targets)}"
    return f"{solution.title} reproduces {scope} at a congruence of {FAIR_CONGRUENCE} or more: {details}."


def _format_span_congruences(solution: SolutionSummary) -> str:
    rows = solution.span_congruences.values()
    details = format_truncated_list(
        (f"{row.target} {row.span_congruence:.3f} (chance {row.chance_congruence:.2f})" for row in rows),
        MAX_LISTED_TARGETS,
    )
    reproduced_groups = _list_reproduced_groups(solution)
    inconclusive_groups = _list_inconclusive_groups(solution)
    criterion = f"at a span congruence of {FAIR_CONGRUENCE} or more with p <= {SIGNIFICANCE_LEVEL}"
    if len(reproduced_groups) == len(rows):
        return f"{solution.title} reproduces every labelled group {criterion}: {details}."
    if len(inconclusive_groups) == len(rows):
        return f"{solution.title} cannot test the labelled groups, since permuted labels can fit as well: {details}."
    if reproduced_groups:
        text = f"{solution.title} reproduces only {format_truncated_list(reproduced_groups)} {criterion}: {details}."
    else:
        text = f"In {solution.title}, no labelled group is reproduced {criterion}: {details}."
    if inconclusive_groups:
        text += f" Inconclusive, since permuted labels can fit as well: {format_truncated_list(inconclusive_groups)}."
    return text
