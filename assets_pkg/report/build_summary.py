"""The results of one build, as the text summary, the figures and the HTML report read them."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import cast

import numpy as np

from assets_pkg import __version__
from assets_pkg._utils.arrays import Array, double_centre, normalize_to_cosines
from assets_pkg._utils.formatting import format_count
from assets_pkg._utils.hashing import compute_digest
from assets_pkg.analysis.congruence import EVAL_TARGET, FAIR_CONGRUENCE, MIN_NAMING_CONGRUENCE
from assets_pkg.config import PATH_KEYS
from assets_pkg.io.module_filter import ModuleFilter
from assets_pkg.io.synthetic import SYNTHETIC_BASE_MODEL, SYNTHETIC_NOTICE
from assets_pkg.metrics import Metric, is_linear_metric
from assets_pkg.report.redaction import PathRedactor
from catalog.reading import BuildReader, LabelledMatrix
from catalog.rows.builds import AssetRow, CheckRow
from catalog.rows.comparisons import ComparisonRow
from catalog.rows.factors import (
    CongruenceRow,
    FactorInitializationRow,
    FactorNameRow,
    InfluenceRow,
    SolutionRow,
    SpanCongruenceRow,
)
from catalog.rows.inputs import AdapterRow, LabelRow

MIN_SALIENT_LOADING = 0.2
MAX_ADAPTERS_PER_POLE = 8
SOLUTION_NAME_PATTERN = re.compile(r"\b((?:un)?centred)_k(\d+)\b(?!/)")
# These assets publish and present the others, so they do not affect the content of a report.
OUTPUT_ASSETS = ("catalog", "report")
OUTPUT_METRIC_CAVEAT = (
    "The `output` metric cannot tell an update from its negative, so keying is ignored, and components and factors "
    "cannot be exported."
)


@dataclass(frozen=True)
class FactorSummary:
    """One oblimin factor.

    Attributes:
        number: The factor's number within its solution, starting at 1.
        name: The user's name for the factor, or "".
        sum_of_squares: The sum of its squared loadings.
        positive_pole: The adapters with salient positive loadings, and those loadings, by descending magnitude.
        negative_pole: The same for negative loadings.
        best_match: The labelled target with the largest absolute congruence. None without labels, below
            MIN_NAMING_CONGRUENCE, and if the factor tracks initialization.
        tracked_initialization: The effect of initialization, if the factor tracks it.
        largest_influence: The adapter whose omission changes the factor most, if the build measured it.
    """

    number: int
    name: str
    sum_of_squares: float
    positive_pole: list[tuple[str, float]]
    negative_pole: list[tuple[str, float]]
    best_match: CongruenceRow | None
    tracked_initialization: FactorInitializationRow | None
    largest_influence: InfluenceRow | None

    @property
    def title(self) -> str:
        """The number and the name, as in "1 Warmth"."""
        return f"{self.number} {self.name}".strip()

    @property
    def warnings(self) -> list[str]:
        """Short phrases that state why the factor may not reflect what the adapters learned."""
        warnings = []
        if tracking := self.tracked_initialization:
            shares = f"{tracking.initialization_share:.0%} of its variance, {tracking.chance_share:.0%} by chance"
            warnings.append(f"tracks initialization: {shares}")
        if (largest := self.largest_influence) and 1 - largest.influence < FAIR_CONGRUENCE:
            warnings.append(f"depends on {largest.adapter}: influence {largest.influence:.2f}")
        return warnings


@dataclass(frozen=True)
class SolutionSummary:
    """A factor solution in its oblimin rotation.

    Attributes:
        row: Its row of the view `solutions`.
        pattern: The loadings: adapters by factor numbers.
        congruence: Tucker's congruences: factor numbers by targets. Empty without labels.
        factors: The factors, in order.
        span_congruences: The tests of the one-pole targets, by target.
    """

    row: SolutionRow
    pattern: LabelledMatrix
    congruence: LabelledMatrix
    factors: list[FactorSummary]
    span_congruences: dict[str, SpanCongruenceRow]

    @property
    def has_eval(self) -> bool:
        """Whether the solution has the Eval target, which requires negative keying."""
        return EVAL_TARGET in self.congruence.column_labels

    @property
    def title(self) -> str:
        """The solution's name, with a warning if the extraction did not converge."""
        return self.row.solution + ("" if self.row.converged else " (not converged)")

    @property
    def plain_title(self) -> str:
        """Like `title`, but in words, as in "5 centred factors"."""
        return describe_solutions(self.title)

    @property
    def best_congruences(self) -> dict[str, float]:
        """The largest absolute congruence of each labelled target with any factor."""
        maxima = np.abs(self.congruence.values).max(axis=0, initial=0)
        return {
            target: float(maximum)
            for target, maximum in zip(self.congruence.column_labels, maxima, strict=True)
            if target != EVAL_TARGET
        }


class BuildSummary:
    """Reads and caches the results of a build, which may contain any subset of the assets.

    Args:
        build: The reader, whose connection must stay open while the summary is in use.
        figure_cache: A directory for rendered figures, or None to render them each time.

    Attributes:
        metrics: The metrics by asset and then by name. An asset that the build lacks maps to an empty dict.
        assets: The build's rows of the view `assets`, by asset.
    """

    def __init__(self, build: BuildReader, figure_cache: Path | None = None) -> None:
        self.build = build
        self.figure_cache = figure_cache
        self.metrics = build.read_metrics()
        self.assets = {row.asset: row for row in build.read_rows(AssetRow)}

    def is_materialized(self, asset: str) -> bool:
        """Return whether the build has a result or a reason for absence for `asset`, and no failed blocking check."""
        is_blocked = any(check.asset == asset and check.blocking for check in self.failed_checks)
        return asset in self.assets and not is_blocked

    def has_result(self, asset: str) -> bool:
        """Return whether `asset` is materialized and not absent."""
        return self.is_materialized(asset) and not self.assets[asset].absent

    @property
    def analysis_assets(self) -> list[AssetRow]:
        """The build's assets other than OUTPUT_ASSETS."""
        return [row for row in self.assets.values() if row.asset not in OUTPUT_ASSETS]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the release, the result versions and the comparisons, which determine every figure."""
        versions = [(row.asset, row.version) for row in self.analysis_assets]
        return compute_digest(__version__, versions, self.build.read_rows(ComparisonRow))

    @cached_property
    def adapters(self) -> list[AdapterRow]:
        """The adapters, sorted by name."""
        reader = self._find_reader("adapters")
        return reader.read_rows(AdapterRow) if reader else []

    @cached_property
    def is_synthetic(self) -> bool:
        """Whether any adapter is from the demo zoo."""
        return any(adapter.base_model == SYNTHETIC_BASE_MODEL for adapter in self.adapters)

    @cached_property
    def labels(self) -> dict[str, LabelRow]:
        """The labels, by adapter name."""
        reader = self._find_reader("labels")
        return {row.adapter: row for row in reader.read_rows(LabelRow)} if reader else {}

    @cached_property
    def targets(self) -> list[str]:
        """The labelled factors, sorted by name."""
        return sorted({label.target for label in self.labels.values()})

    @cached_property
    def failed_checks(self) -> list[CheckRow]:
        """The checks that did not pass, blocking or not."""
        return self.build.read_rows(CheckRow, passed=False)

    @cached_property
    def skipped_checks(self) -> dict[str, list[str]]:
        """The checks that did not run, as `asset.name`, by the reason."""
        names_by_reason = defaultdict(list)
        for check in self.build.read_rows(CheckRow):
            if check.passed is None:
                names_by_reason[check.message].append(f"{check.asset}.{check.name}")
        return dict(names_by_reason)

    @cached_property
    def path_redactor(self) -> PathRedactor:
        """A redactor that knows the build's source, labels, adapters, base models and compared homes."""
        settings = self.build.settings
        paths = [settings.get(key) for key in PATH_KEYS]
        paths += [path for adapter in self.adapters for path in (adapter.adapter, adapter.base_model)]
        paths += [comparison.other for comparison in self.build.read_rows(ComparisonRow)]
        return PathRedactor(filter(None, paths))

    @cached_property
    def metric(self) -> Metric:
        """The inner product that was analysed."""
        reader = self._find_reader("similarity")
        return cast(Metric, reader.read_metric() if reader else "frobenius")

    @cached_property
    def module_filter(self) -> ModuleFilter:
        """The part of the network that was analysed."""
        rows = self._gram_reader.read_rows(AssetRow, asset="gram") if self._gram_reader else []
        settings = json.loads(rows[0].settings) if rows else {}
        return ModuleFilter(settings.get("modules", ()), settings.get("exclude_modules", ()))

    @cached_property
    def gram_error_bound(self) -> float:
        """The maximum error of an analysed cosine. It is 0 for an exact Gram, and if there is no Gram."""
        if self.metric != "frobenius":
            return 0.0
        return self._gram_reader.read_metrics()["gram"].get("error_bound", 0.0) if self._gram_reader else 0.0

    @property
    def gram_description(self) -> str:
        """A noun phrase for the kind of Gram, such as "the exact Gram"."""
        if self.metric != "frobenius":
            return f"the Gram of the {self.metric} metric"
        if self.gram_error_bound:
            return _describe_bounded_gram(self.gram_error_bound)
        if not self.adapters or not self._gram_reader:
            return "the Gram"
        return "the exact Gram" if any(adapter.content_hash for adapter in self.adapters) else "a Gram file"

    @property
    def caveats(self) -> list[str]:
        """The sentences that must accompany every presentation of the results."""
        caveats = []
        if self.is_synthetic:
            caveats.append(SYNTHETIC_NOTICE)
        if self.gram_error_bound:
            caveats.append(format_bounded_gram_caveat(self.gram_error_bound))
        if not is_linear_metric(self.metric):
            caveats.append(OUTPUT_METRIC_CAVEAT)
        return caveats

    @property
    def has_gram(self) -> bool:
        """Whether the catalogue has the Gram that this build's results derive from."""
        return self._gram_reader is not None

    @cached_property
    def gram(self) -> LabelledMatrix:
        """The analysed Gram matrix of the non-zero adapters, sorted by name. It is empty unless `has_gram`."""
        reader = self._find_reader("similarity") if self.metric != "frobenius" else None
        own_matrix = reader.read_gram("similarity") if reader else None
        return own_matrix if own_matrix and own_matrix.row_labels else self.frobenius_gram

    @cached_property
    def frobenius_gram(self) -> LabelledMatrix:
        """Like `gram`, but the matrix of the asset `gram`, whatever the metric."""
        return (self._gram_reader or self.build).read_gram()

    def read_cosines(self, *, centred: bool = False) -> LabelledMatrix:
        """Return the cosines of the non-zero adapters. With `centred`, the mean adapter is subtracted first."""
        names = self.gram.row_labels
        inner_products = double_centre(self.gram.values) if centred and names else self.gram.values
        return LabelledMatrix(names, names, normalize_to_cosines(inner_products))

    @cached_property
    def solutions(self) -> list[SolutionSummary]:
        """The distinct factor solutions, sorted by asset."""
        return [self._read_solution(row) for row in self.build.read_rows(SolutionRow, order_by="asset")]

    def find_solution(self, asset: str) -> SolutionSummary | None:
        """Return the solution of an asset such as `fa_centred_retained`, or None for any other asset.

        The match is by matrix and k, since a retained solution is stored as the hypothesis solution if k is the same.
        """
        if not asset.startswith("fa_"):
            return None
        matrix = asset.removeprefix("fa_").partition("_")[0]
        factor_count = self.metrics[asset].get("k")
        for solution in self.solutions:
            if solution.row.matrix == matrix and solution.row.k == factor_count:
                return solution
        return None

    @cached_property
    def _gram_reader(self) -> BuildReader | None:
        return self._find_reader("gram")

    def _find_reader(self, asset: str) -> BuildReader | None:
        """A partial build's results need the names, labels and caveats of inputs that an earlier build recorded."""
        return self.build if asset in self.assets else self.build.find_upstream_reader(asset)

    def _read_solution(self, row: SolutionRow) -> SolutionSummary:
        pattern = self.build.read_pattern(row.solution)
        name_rows = self.build.read_rows(FactorNameRow, solution=row.solution)
        factor_names = {name_row.factor: name_row.factor_name for name_row in name_rows}
        congruence_rows = self.build.read_rows(
            CongruenceRow, order_by="abs(congruence)", solution=row.solution, rotation="oblimin"
        )
        influence_rows = self.build.read_rows(InfluenceRow, order_by="influence, adapter", solution=row.solution)
        tracking_rows = self.build.read_rows(FactorInitializationRow, solution=row.solution, tracks_initialization=True)
        tracked_initializations = {tracking.factor: tracking for tracking in tracking_rows}
        # Both orders are ascending, so the last row of each factor has its largest value.
        largest_influences = {influence.factor: influence for influence in influence_rows}
        best_matches = {
            match.factor: match
            for match in congruence_rows
            if match.target != EVAL_TARGET
            and abs(match.congruence) >= MIN_NAMING_CONGRUENCE
            and match.factor not in tracked_initializations
        }
        factors = [
            FactorSummary(
                number=number,
                name=factor_names.get(number, ""),
                sum_of_squares=float(loadings @ loadings),
                positive_pole=_select_pole(pattern.row_labels, loadings, sign=1),
                negative_pole=_select_pole(pattern.row_labels, loadings, sign=-1),
                best_match=best_matches.get(number),
                tracked_initialization=tracked_initializations.get(number),
                largest_influence=largest_influences.get(number),
            )
            for number, loadings in enumerate(pattern.values.T, start=1)
        ]
        congruence = self.build.read_matrix(
            "congruence", "factor", "target", "congruence", solution=row.solution, rotation="oblimin"
        )
        span_rows = self.build.read_rows(SpanCongruenceRow, solution=row.solution)
        return SolutionSummary(row, pattern, congruence, factors, {span.target: span for span in span_rows})


def describe_solutions(text: str) -> str:
    """Replace each name of a solution in `text` with words: "centred_k5" becomes "5 centred factors"."""
    return SOLUTION_NAME_PATTERN.sub(lambda match: format_count(int(match[2]), f"{match[1]} factor"), text)


def _select_pole(names: list[str], loadings: Array, *, sign: int) -> list[tuple[str, float]]:
    signed_loadings = sign * loadings
    indices = np.argsort(-signed_loadings)[:MAX_ADAPTERS_PER_POLE]
    return [(names[i], float(loadings[i])) for i in indices if signed_loadings[i] >= MIN_SALIENT_LOADING]


def format_bounded_gram_caveat(error_bound: float) -> str:
    """Return the sentence that accompanies every result of a Gram that is not exact."""
    return f"This zoo has {_describe_bounded_gram(error_bound)}."


def _describe_bounded_gram(error_bound: float) -> str:
    return f"a bounded Gram (every cosine within {error_bound:.1e} of exact)"
