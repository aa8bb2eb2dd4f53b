"""Options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from assets_pkg.home import DEFAULT_HOME, HOME_VARIABLE

if TYPE_CHECKING:
    from assets_pkg.api.home import AtlasHome

HomeOption = Annotated[
    Path | None,
    Option("--home", help=f"The zoo's home.  [default: ${HOME_VARIABLE}, or ./{DEFAULT_HOME}]", metavar="DIR"),
]
ToleranceOption = Annotated[float | None, Option(help="Allow each cosine this much error, for speed. 0 is exact.")]
EngineOption = Annotated[Literal["local", "modal", "dask"] | None, Option(help="Where weights are read.")]
BaseModelOption = Annotated[
    str | None, Option(help="The base model's directory or Hub name, which some results need.", metavar="PATH_OR_ID")
]
FormatOption = Annotated[Literal["table", "csv", "json"], Option("--format", help="How to print the rows.")]
BuildOption = Annotated[int | None, Option("--build", help="An earlier build, by its number.")]


def open_home(directory: Path | None) -> "AtlasHome":
    """Return the home that `--home` names. DuckDB is imported here, and so only by the commands that need it."""
    from assets_pkg.api import home

    return home.open_home(directory)
