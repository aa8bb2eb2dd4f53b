"""Validate and convert the arguments of `AtlasHome.steer_model`."""

from collections.abc import Iterable
from numbers import Real
from os import PathLike

from assets_pkg.api.arguments import PathArgument, convert_path, convert_strings, validate_type
from assets_pkg.errors import InputError
from assets_pkg.model.prompts import DEFAULT_PROMPTS, read_prompts


def convert_prompts(prompts: PathArgument | Iterable[str] | None) -> list[str]:
    """Return the prompts in a file or a list, or the defaults."""
    if prompts is None:
        return list(DEFAULT_PROMPTS)
    if isinstance(prompts, str | PathLike):
        return read_prompts(convert_path("prompts", prompts))
    if not (texts := convert_strings("prompts", prompts)):
        raise InputError("prompts=[]; expected at least one prompt. Pass None for the defaults.")
    return texts


def convert_strengths(strengths: Iterable[float] | None) -> list[float] | None:
    """Return `strengths` as a list of floats."""
    if strengths is None:
        return None
    validate_type("strengths", strengths, Iterable, "a list of numbers")
    values = list(strengths)
    for index, value in enumerate(values):
        validate_type(f"strengths[{index}]", value, Real, "a number")
    return [float(value) for value in values]
