"""The command `steer`."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from assets_pkg.cli.options import BaseModelOption, EngineOption, HomeOption, open_home
from assets_pkg.cli.printing import print_lines
from assets_pkg.errors import InputError


def steer_model(
    direction: Annotated[str, Argument(help="Such as pc1, mean, axis/E, centred_k5/1 or contrast/COLUMN/A/B.")],
    prompts: Annotated[
        Path | None,
        Option(help="One prompt per line, or a JSON list.  [default: 8 neutral prompts]", metavar="FILE"),
    ] = None,
    strengths: Annotated[
        list[str] | None,
        Option(
            help="In mean adapter norms, such as -1,-0.5,0.5,1. It may be repeated.  "
            "[default: those of each sign that give 0.05, 0.25 and 1 nats per token]",
            metavar="NUMBERS",
        ),
    ] = None,
    base_model: BaseModelOption = None,
    max_tokens: Annotated[int, Option(min=1, help="Cut off a response at this many tokens.")] = 64,
    rank: Annotated[int | None, Option(min=1, help="Apply the best approximation of this rank.")] = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Seeds the sampling and the control.")] = 0,
    engine: EngineOption = None,
    home: HomeOption = None,
) -> None:
    """Run the base model along a direction, beside a random control at the same KL."""
    result = open_home(home).steer_model(
        direction,
        prompts=prompts,
        strengths=parse_strengths(strengths) if strengths else None,
        base_model=base_model,
        max_tokens=max_tokens,
        rank=rank,
        seed=seed,
        engine=engine,
    )
    print_lines(result.format_lines())


def parse_strengths(values: list[str]) -> list[float]:
    """Return the numbers in the values of `--strengths`, which commas or spaces separate."""
    text = " ".join(values)
    try:
        # The report prints a typographic minus sign.
        return [float(word) for word in re.findall(r"[^,\s]+", text.replace("−", "-"))]
    except ValueError:
        raise InputError(
            f"--strengths cannot be {text!r}; expected numbers and commas. Write them as in --strengths -1,-0.5,0.5,1."
        ) from None


COMMANDS: dict[str, Callable[..., None]] = {"steer": steer_model}
