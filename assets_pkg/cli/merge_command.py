"""The command `merge`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from assets_pkg.cli.options import BaseModelOption, EngineOption
from assets_pkg.cli.printing import print_lines
from assets_pkg.cli.weight_commands import AdapterDirectoryOption, RankOption


def merge_adapters(
    adapters: Annotated[
        list[str],
        Argument(
            help="Adapters, fine-tunes or directories of them. The default weight is 1.", metavar="ADAPTER[:WEIGHT]..."
        ),
    ],
    output: AdapterDirectoryOption,
    rank: RankOption = None,
    base_model: BaseModelOption = None,
    engine: EngineOption = None,
    settings: Annotated[Path | None, Option(help="A file like atlas.toml, for memory_gb and other settings.")] = None,
) -> None:
    """Write a weighted sum of adapters as one LoRA, with no home."""
    from assets_pkg.api import merge
    from assets_pkg.operations.merge import split_weight

    result = merge.merge_adapters(
        map(split_weight, adapters),
        output_directory=output,
        rank=rank,
        base_model=base_model,
        engine=engine,
        settings_path=settings,
    )
    print_lines(result.format_lines())


COMMANDS: dict[str, Callable[..., None]] = {"merge": merge_adapters}
