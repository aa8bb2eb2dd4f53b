"""The row types of steering runs."""

from typing import NamedTuple

from catalog.rows import register_view


@register_view("steering")
class SteeringRow(NamedTuple):
    """One dose of a direction or of its control."""

    direction: str
    dose: int
    is_control: bool
    strength: float
    kl_per_token: float
    loop_share: float
    cut_off_share: float
    is_degenerate: bool
    base_model: str
    rank: int
    max_tokens: int
    seed: int


@register_view("steering_transcripts")
class TranscriptRow(NamedTuple):
    """The response to one prompt at one dose."""

    direction: str
    dose: int
    is_control: bool
    strength: float
    prompt_number: int
    prompt: str
    response: str
    is_looping: bool
    is_cut_off: bool
    prompt_tokens: list[int]
    response_tokens: list[int]
