"""Run a model over a range of doses of a direction, beside a control at the same KL."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from assets_pkg._utils.progress import track_progress
from assets_pkg.kernels.merge import LowRankFactors
from assets_pkg.model.dose import DoseMeter, UnreachableDoseError
from assets_pkg.model.loading import LanguageModel
from assets_pkg.model.sampling import Sample, encode_prompts, sample_responses
from assets_pkg.model.updates import ModelUpdate

DEFAULT_TARGET_KLS = (0.05, 0.25, 1.0)
LOOP_WINDOW_WORD_COUNT = 10
MIN_LOOP_OCCURRENCES = 4


@dataclass(frozen=True)
class DoseResult:
    """The model's behaviour at one strength.

    Attributes:
        dose: 0 for the base model. Otherwise the position among the strengths of its sign, with that sign.
        is_control: Whether the update is the control.
        strength: The multiplier of the update.
        kl_per_token: The dose, on the base model's responses.
        samples: One per prompt.
        responses: Their text.
    """

    dose: int
    is_control: bool
    strength: float
    kl_per_token: float
    samples: list[Sample]
    responses: list[str]


def is_looping(response: str) -> bool:
    """Return whether a window of LOOP_WINDOW_WORD_COUNT words occurs MIN_LOOP_OCCURRENCES times, overlaps included."""
    words = response.split()
    starts = range(len(words) - LOOP_WINDOW_WORD_COUNT + 1)
    counts = Counter(tuple(words[start : start + LOOP_WINDOW_WORD_COUNT]) for start in starts)
    return max(counts.values(), default=0) >= MIN_LOOP_OCCURRENCES


def run_doses(
    language_model: LanguageModel,
    factors: Mapping[str, LowRankFactors],
    control_factors: Mapping[str, LowRankFactors] | None,
    prompts: Sequence[str],
    *,
    strengths: Sequence[float] | None,
    max_token_count: int,
    seed: int,
) -> tuple[list[DoseResult], list[str]]:
    """Sample responses from the base model, and from the direction and its control at each strength.

    Args:
        language_model: The base model.
        factors: The direction at strength 1.
        control_factors: The control at strength 1, if there is one.
        prompts: The text of the prompts.
        strengths: Distinct non-zero strengths. None finds those that give DEFAULT_TARGET_KLS, for each sign.
        max_token_count: The limit on the tokens in a response.
        seed: Seeds the sampling. Every dose uses the same random numbers.

    Returns:
        The results sorted by dose, and one sentence for each dose or control that is left out.
    """
    update = ModelUpdate(language_model, factors)
    control = ModelUpdate(language_model, control_factors) if control_factors else None
    encoded_prompts = encode_prompts(language_model, prompts, max_token_count)
    dose_count = 2 * len(DEFAULT_TARGET_KLS) if strengths is None else len(strengths)
    run_count = 1 + dose_count * (2 if control else 1)
    with track_progress("Steering", run_count * len(prompts)) as advance_progress:
        runner = _DoseRunner(language_model, encoded_prompts, max_token_count, seed, advance_progress)
        for sign in (-1, 1):
            if strengths is None:
                runner.run_target_kls(update, sign, dict(enumerate(DEFAULT_TARGET_KLS, start=1)), is_control=False)
            else:
                runner.run_strengths(update, sign, sorted((value for value in strengths if value * sign > 0), key=abs))
            if control:
                kls = {abs(result.dose): result.kl_per_token for result in runner.results if result.dose * sign > 0}
                runner.run_target_kls(control, sign, kls, is_control=True)
    return sorted(runner.results, key=lambda result: (result.dose, result.is_control)), runner.omissions


class _DoseRunner:
    """Collects the results of one set of prompts, starting with the base model's."""

    def __init__(
        self,
        language_model: LanguageModel,
        prompts: list[list[int]],
        max_token_count: int,
        seed: int,
        advance_progress: Callable[[float], None],
    ) -> None:
        self._language_model = language_model
        self._prompts = prompts
        self._max_token_count = max_token_count
        self._seed = seed
        self._advance_progress = advance_progress
        self.results: list[DoseResult] = []
        self.omissions: list[str] = []
        self._sample_dose(0, 0.0, 0.0, is_control=False)
        self._meter = DoseMeter(language_model, self.results[0].samples)

    def run_strengths(self, update: ModelUpdate, sign: int, strengths: Sequence[float]) -> None:
        """Run `strengths`, which have the sign `sign` and ascend in magnitude."""
        for number, strength in enumerate(strengths, start=1):
            kl = self._meter.measure_kl(update, strength)
            with update.apply_strength(strength):
                self._sample_dose(sign * number, strength, kl, is_control=False)

    def run_target_kls(self, update: ModelUpdate, sign: int, kls: Mapping[int, float], *, is_control: bool) -> None:
        """Run the strengths of the sign `sign` that give `kls`, whose keys are the unsigned dose numbers."""
        subject = "control" if is_control else "direction"
        previous = None
        for number, target_kl in kls.items():
            if not 0 < target_kl < math.inf:
                self.omissions.append(f"A dose of the {subject} is left out, since the KL to match is {target_kl:g}.")
                self._advance_progress(len(self._prompts))
                continue
            # The KL is close to quadratic in the strength.
            estimate = previous.strength * math.sqrt(target_kl / previous.kl_per_token) if previous else float(sign)
            try:
                previous = self._meter.find_strength(update, target_kl, estimate)
            except UnreachableDoseError as error:
                self.omissions.append(f"A dose of the {subject} is left out. {error.finding}")
                self._advance_progress(len(self._prompts))
                continue
            with update.apply_strength(previous.strength):
                self._sample_dose(sign * number, previous.strength, previous.kl_per_token, is_control=is_control)

    def _sample_dose(self, dose: int, strength: float, kl: float, *, is_control: bool) -> None:
        samples = sample_responses(
            self._language_model,
            self._prompts,
            self._max_token_count,
            seed=self._seed,
            advance_progress=self._advance_progress,
        )
        decode = self._language_model.tokenizer.decode
        responses = [decode(sample.response_tokens, skip_special_tokens=True) for sample in samples]
        self.results.append(DoseResult(dose, is_control, strength, kl, samples, responses))
