"""Measure the dose of an update, as the mean KL divergence per token, and find the strength that gives a dose."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import Any

from assets_pkg._utils.progress import track_progress
from assets_pkg.errors import InputError
from assets_pkg.kernels.merge import LowRankFactors
from assets_pkg.model.loading import LanguageModel
from assets_pkg.model.prompts import DEFAULT_PROMPTS
from assets_pkg.model.sampling import Sample, encode_prompts, sample_responses
from assets_pkg.model.updates import ModelUpdate

SCORED_TOKENS_PER_RESPONSE = 32
MAX_BATCH_LOGIT_COUNT = 2**24
MAX_BATCH_TOKEN_COUNT = 4096
MAX_CACHED_LOGIT_COUNT = 2**27
KL_TOLERANCE = 0.015
MIN_SEARCH_STRENGTH = 1e-12
MAX_SEARCH_STRENGTH = 1e5
MAX_SEARCH_STEP = math.log(30)
TYPICAL_EVALUATION_COUNT = 4
KL_DEFINITION = (
    "The mean, over every response token of every sequence, of KL(base || adapted) in nats between the two next-token "
    "distributions that predict that token. Each sequence is prompt_tokens + response_tokens, run in float32."
)


class UnreachableDoseError(InputError):
    """No strength gives the target KL divergence. The attribute `finding` is the message without the remedy."""

    def __init__(self, finding: str) -> None:
        super().__init__(f"{finding} Pass another --target-kl, or choose another direction.")
        self.finding = finding


@dataclass(frozen=True)
class Calibration:
    """The strength that gives a dose.

    Attributes:
        strength: The signed multiplier of the update.
        kl_per_token: The dose measured at `strength`.
        samples: The calibration text.
    """

    strength: float
    kl_per_token: float
    samples: list[Sample]

    def describe_text(self) -> dict[str, object]:
        """Return, as JSON values, all that is needed to measure the dose again."""
        sequences = [
            {"prompt_tokens": sample.prompt_tokens, "response_tokens": sample.response_tokens}
            for sample in self.samples
        ]
        return {"kl_per_token": self.kl_per_token, "definition": KL_DEFINITION, "sequences": sequences}


class DoseMeter:
    """Measures KL_DEFINITION on the first SCORED_TOKENS_PER_RESPONSE tokens of the base model's responses.

    Attributes:
        samples: The calibration text, with the responses shortened to the scored tokens.
    """

    def __init__(self, language_model: LanguageModel, base_samples: Sequence[Sample]) -> None:
        self._language_model = language_model
        self.samples = [
            sample._replace(response_tokens=sample.response_tokens[:SCORED_TOKENS_PER_RESPONSE])
            for sample in base_samples
        ]
        self._token_count = sum(len(sample.response_tokens) for sample in self.samples)
        self._batches = list(_split_batches(self.samples, language_model.vocabulary_size))
        self._base_log_probabilities: dict[int, Any] = {}
        self._cached_logit_count = 0

    def measure_kl(self, update: ModelUpdate, strength: float) -> float:
        """Return the dose of `update` at `strength`, which is infinite if the logits overflow."""
        import torch

        total = 0.0
        with self._language_model.enter_inference():
            for index, batch in enumerate(self._batches):
                base = self._get_base_log_probabilities(index)
                with update.apply_strength(strength):
                    steered = self._compute_log_probabilities(batch)
                # A model may mask tokens with -inf in both distributions.
                terms = torch.where(base.isneginf(), 0.0, base.exp() * (base - steered))
                total += float(terms.sum(dim=1).cpu().double().sum())
        return max(0.0, total / self._token_count) if math.isfinite(total) else math.inf

    def find_strength(self, update: ModelUpdate, target_kl: float, initial_strength: float) -> Calibration:
        """Return a strength with the sign of `initial_strength` whose dose is within KL_TOLERANCE of `target_kl`.

        Raises:
            UnreachableDoseError: If there is none.
        """
        strength, kl = search_strength(lambda value: self.measure_kl(update, value), target_kl, initial_strength)
        return Calibration(strength, kl, self.samples)

    def _get_base_log_probabilities(self, index: int) -> Any:
        if index in self._base_log_probabilities:
            return self._base_log_probabilities[index]
        log_probabilities = self._compute_log_probabilities(self._batches[index])
        if self._cached_logit_count + log_probabilities.numel() <= MAX_CACHED_LOGIT_COUNT:
            self._base_log_probabilities[index] = log_probabilities
            self._cached_logit_count += log_probabilities.numel()
        return log_probabilities

    def _compute_log_probabilities(self, batch: Sequence[Sample]) -> Any:
        """Return the distributions that predict the response tokens, shape (token_count, vocabulary_size)."""
        import torch

        model = self._language_model.model
        inputs = [sample.tokens[:-1] for sample in batch]
        width = max(map(len, inputs))
        # In a causal model, padding on the right affects no earlier position.
        tokens = torch.tensor([row + [0] * (width - len(row)) for row in inputs], device=model.device)
        logits = model(input_ids=tokens, use_cache=False, logits_to_keep=_count_kept_positions(batch)).logits
        offset = width - logits.shape[1]
        rows = [
            sample_logits[len(sample.prompt_tokens) - 1 - offset :][: len(sample.response_tokens)]
            for sample, sample_logits in zip(batch, logits, strict=True)
        ]
        return torch.cat(rows).log_softmax(dim=1)


def validate_target_kl(target_kl: object) -> None:
    """Raise InputError unless `target_kl` is a positive finite number."""
    if not (isinstance(target_kl, Real) and 0 < float(target_kl) < math.inf):
        raise InputError(f"--target-kl cannot be {target_kl!r}; expected nats per token above 0, such as 0.25.")


def calibrate_strength(
    language_model: LanguageModel,
    factors: Mapping[str, LowRankFactors],
    target_kl: float,
    sign: float = 1.0,
    prompts: Sequence[str] = DEFAULT_PROMPTS,
) -> Calibration:
    """Find the multiple of an update whose dose is `target_kl`, on seeded responses to `prompts`.

    Args:
        language_model: The base model.
        factors: The update at strength 1, by the zoo's module name.
        target_kl: The dose in nats per token, which is met within KL_TOLERANCE.
        sign: The strength has the sign of this number.
        prompts: The text of the prompts.

    Raises:
        InputError: If `target_kl` is not positive or is unreachable, or the modules do not match the model's.
    """
    validate_target_kl(target_kl)
    update = ModelUpdate(language_model, factors)
    tokens = encode_prompts(language_model, prompts, SCORED_TOKENS_PER_RESPONSE)
    with track_progress("Calibration", 1 + TYPICAL_EVALUATION_COUNT) as advance_progress:
        meter = DoseMeter(language_model, sample_responses(language_model, tokens, SCORED_TOKENS_PER_RESPONSE))
        advance_progress(1)
        calibration = meter.find_strength(update, float(target_kl), math.copysign(1.0, sign))
        advance_progress(TYPICAL_EVALUATION_COUNT)
    return calibration


def search_strength(
    measure_kl: Callable[[float], float], target_kl: float, initial_strength: float
) -> tuple[float, float]:
    """Return (strength, KL) with the KL within KL_TOLERANCE of `target_kl`, and the sign of `initial_strength`.

    The search is on logarithmic axes, where the KL is close to a line of slope 2. Secant steps bracket the target, and
    Brent's method refines the bracket.

    Raises:
        UnreachableDoseError: If the KL stays on one side of the target, or jumps over it.
    """
    from scipy.optimize import brentq

    measured_kls: dict[float, float] = {}

    def get_strength(log_strength: float) -> float:
        return math.copysign(math.exp(log_strength), initial_strength)

    @cache
    def compute_error(log_strength: float) -> float:
        kl = measured_kls[log_strength] = measure_kl(get_strength(log_strength))
        ratio = min(max(kl / target_kl, 1e-30), 1e30)
        return 0.0 if abs(ratio - 1) <= KL_TOLERANCE else math.log(ratio)

    lower_limit = math.log(MIN_SEARCH_STRENGTH)
    upper_limit = math.log(MAX_SEARCH_STRENGTH)
    current = min(max(math.log(abs(initial_strength)), lower_limit), upper_limit)
    slope = 2.0
    while error := compute_error(current):
        # The minimum step grows, so that a KL which saturates just short of the target ends the search.
        min_step = 0.002 * 3.0 ** len(measured_kls)
        step = min(max(abs(error) / slope, min_step), MAX_SEARCH_STEP)
        following = min(max(current - math.copysign(step, error), lower_limit), upper_limit)
        if following == current:
            break
        if error * compute_error(following) < 0:
            current = float(brentq(compute_error, current, following, xtol=1e-4, disp=False))
            break
        slope = max((compute_error(following) - error) / (following - current), 0.25)
        current = following

    if compute_error(current):
        closest = min(measured_kls, key=lambda point: abs(compute_error(point)))
        sign_name = "positive" if initial_strength > 0 else "negative"
        raise UnreachableDoseError(
            f"A KL of {target_kl:.3g} nats per token is unreachable at {sign_name} strengths: the closest is "
            f"{measured_kls[closest]:.3g}, at strength {get_strength(closest):.3g}."
        )
    return get_strength(current), measured_kls[current]


def _count_kept_positions(batch: Sequence[Sample]) -> int:
    return max(len(sample.tokens) for sample in batch) - min(len(sample.prompt_tokens) for sample in batch)


def _split_batches(samples: Sequence[Sample], vocabulary_size: int) -> Iterator[list[Sample]]:
    """Group prompts of similar length, within MAX_BATCH_LOGIT_COUNT and MAX_BATCH_TOKEN_COUNT."""
    batch: list[Sample] = []
    for sample in sorted(samples, key=lambda sample: len(sample.prompt_tokens)):
        candidate = [*batch, sample]
        logit_count = len(candidate) * _count_kept_positions(candidate) * vocabulary_size
        token_count = len(candidate) * max(len(member.tokens) for member in candidate)
        if batch and (logit_count > MAX_BATCH_LOGIT_COUNT or token_count > MAX_BATCH_TOKEN_COUNT):
            yield batch
            candidate = [sample]
        batch = candidate
    yield batch
