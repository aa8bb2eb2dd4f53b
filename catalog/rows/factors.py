"""The row types of the factor analysis and its diagnostics."""

from typing import NamedTuple

from catalog.rows import register_view


@register_view("eigenvalues")
class EigenvalueRow(NamedTuple):
    """One eigenvalue of a cosine matrix."""

    matrix: str
    reduction: str
    rank: int
    eigenvalue: float


@register_view("parallel_analysis")
class ParallelAnalysisRow(NamedTuple):
    """The parallel analysis of one matrix and reduction at one N. If `absent` is set, the results are None."""

    matrix: str
    reduction: str
    n_obs: int
    is_reference: bool
    retained: int | None
    margin: float | None
    decided: bool | None
    draws: int | None
    absent: str | None


@register_view("solutions")
class SolutionRow(NamedTuple):
    """One factor solution."""

    solution: str
    asset: str
    matrix: str
    k: int
    iterations: int
    converged: bool
    heywood_count: int
    mean_communality: float
    ridge: bool
    kaiser: bool
    starts_agreeing: int
    rmsr: float | None
    extraction: str


@register_view("loadings")
class LoadingRow(NamedTuple):
    """One adapter's loading on one factor."""

    solution: str
    rotation: str
    adapter: str
    factor: int
    loading: float
    structure: float


@register_view("communalities")
class CommunalityRow(NamedTuple):
    """One adapter's communality in one solution."""

    solution: str
    adapter: str
    communality: float
    heywood: bool


@register_view("congruence")
class CongruenceRow(NamedTuple):
    """Tucker's congruence between one factor and one target."""

    solution: str
    rotation: str
    factor: int
    target: str
    congruence: float


@register_view("factor_names")
class FactorNameRow(NamedTuple):
    """A user's factor name, and the oblimin factor that it is assigned to."""

    solution: str
    factor: int
    factor_name: str
    congruence: float


@register_view("name_anchors")
class NameAnchorRow(NamedTuple):
    """One loading of the pattern that a factor name was first assigned to."""

    named_as: str
    factor_name: str
    adapter: str
    loading: float


@register_view("congruence_intervals")
class CongruenceIntervalRow(NamedTuple):
    """The 95% interval of the congruence between one oblimin factor and one target."""

    solution: str
    factor: int
    target: str
    low: float
    high: float


@register_view("factor_stability")
class FactorStabilityRow(NamedTuple):
    """The stability of one oblimin factor under resampling."""

    solution: str
    factor: int
    stability: float
    worst: float
    largest_influence: float | None
    influential_adapter: str | None


@register_view("effective_n")
class EffectiveNRow(NamedTuple):
    """The estimate of N, and the number of factors retained at it."""

    effective_n: float
    n_obs: int
    retained: int


@register_view("congruence_tests")
class CongruenceTestRow(NamedTuple):
    """The permutation test of one target's best congruence."""

    solution: str
    target: str
    congruence: float
    p_value: float


@register_view("alignment_tests")
class AlignmentTestRow(NamedTuple):
    """The permutation test of the keyed cosines of one matrix."""

    matrix: str
    within_factors: float | None
    between_factors: float | None
    p_value: float | None


@register_view("influence")
class InfluenceRow(NamedTuple):
    """The leave-one-out influence of one adapter on one oblimin factor."""

    solution: str
    factor: int
    adapter: str
    influence: float


@register_view("span_congruence")
class SpanCongruenceRow(NamedTuple):
    """How well the factors of one solution together reproduce one one-pole target."""

    solution: str
    target: str
    span_congruence: float
    chance_congruence: float
    p_value: float


@register_view("factor_initialization")
class FactorInitializationRow(NamedTuple):
    """The share of one oblimin factor's variance that the initializations of lora_A explain."""

    solution: str
    factor: int
    initialization_share: float
    chance_share: float
    tracks_initialization: bool


@register_view("retention")
class RetentionRow(NamedTuple):
    """The number of factors of one matrix that one rule retains, or None if the rank is too low for the rule."""

    matrix: str
    rule: str
    retained: int | None


@register_view("residuals")
class ResidualRow(NamedTuple):
    """One of the pairs of adapters whose cosine a solution fits worst."""

    solution: str
    adapter_a: str
    adapter_b: str
    cosine: float
    residual: float


@register_view("target_rotation_tests")
class TargetRotationTestRow(NamedTuple):
    """The congruence of one target-rotated factor with its target, and that of the same fit to permuted labels."""

    solution: str
    factor: int
    target: str
    congruence: float
    chance_congruence: float
    p_value: float


@register_view("solution_congruence")
class SolutionCongruenceRow(NamedTuple):
    """Tucker's congruence between an oblimin factor of one solution and one of another."""

    solution_a: str
    factor_a: int
    solution_b: str
    factor_b: int
    congruence: float


@register_view("polarity_tests")
class PolarityTestRow(NamedTuple):
    """One polarity statistic of the raw or the residual cosines."""

    variant: str
    statistic: str
    value: float
    p_value: float
