"""Commands that read the weights of the current build: export, place and compare."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from assets_pkg.cli.log_handler import logger
from assets_pkg.cli.options import BaseModelOption, EngineOption, FormatOption, HomeOption, open_home
from assets_pkg.cli.printing import print_lines, print_rows

AdapterDirectoryOption = Annotated[Path, Option("-o", "--output", help="A new directory for the adapter.")]
RankOption = Annotated[
    int | None,
    Option(min=1, help="Keep the best approximation of this rank.  [default: exact for LoRAs, otherwise 64]"),
]


def export_direction(
    direction: Annotated[str, Argument(help="Such as pc1, mean, axis/E, centred_k5/1 or contrast/COLUMN/A/B.")],
    output: AdapterDirectoryOption,
    rank: RankOption = None,
    strength: Annotated[
        float | None, Option(help="The norm, in mean adapter norms. It may be negative.  [default: 1]")
    ] = None,
    target_kl: Annotated[
        float | None, Option(help="Find the strength that gives this KL from the base model, in nats per token.")
    ] = None,
    reverse: Annotated[bool, Option("--reverse", help="Negate the direction, as for --target-kl.")] = False,
    prompts: Annotated[
        Path | None, Option(help="The prompts on which --target-kl is measured, one per line.", metavar="FILE")
    ] = None,
    base_model: BaseModelOption = None,
    engine: EngineOption = None,
    home: HomeOption = None,
) -> None:
    """Write a direction as a PEFT adapter."""
    result = open_home(home).export_direction(
        direction,
        output_directory=output,
        rank=rank,
        strength=strength,
        target_kl=target_kl,
        reverse=reverse,
        prompts=prompts,
        base_model=base_model,
        engine=engine,
    )
    print_lines(result.format_lines())


def place_adapters(
    adapters: Annotated[list[str], Argument(help="Adapters, or directories of them.")],
    output_format: FormatOption = "table",
    base_model: BaseModelOption = None,
    engine: EngineOption = None,
    home: HomeOption = None,
) -> None:
    """Project other adapters onto the existing directions."""
    from assets_pkg.operations.projection import PROJECTION_COLUMNS

    result = open_home(home).project_adapters(adapters, base_model=base_model, engine=engine)
    for caveat in result.caveats:
        logger.info(caveat)
    if output_format == "table":
        print_lines(result.format_lines())
    else:
        print_rows(PROJECTION_COLUMNS, result.to_rows(), output_format)


def compare_homes(
    other: Annotated[Path, Argument(help="The home of a control or replicate zoo.")],
    engine: EngineOption = None,
    home: HomeOption = None,
) -> None:
    """Compare this zoo with another, and add the result to the catalogue and the report."""
    print_lines(open_home(home).compare_with(other, engine=engine).format_lines())


COMMANDS: dict[str, Callable[..., None]] = {
    "export": export_direction,
    "place": place_adapters,
    "compare": compare_homes,
}
