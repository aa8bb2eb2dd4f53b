"""Commands that read the catalogue, and prune it."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, confirm

from assets_pkg._utils.formatting import format_byte_count, format_count, format_truncated_list
from assets_pkg.cli.options import BuildOption, FormatOption, HomeOption, open_home
from assets_pkg.cli.printing import print_lines, print_rows

MAX_LISTED_BUILDS = 30


def print_query(query: str, output_format: FormatOption = "table", home: HomeOption = None) -> None:
    """Run one read-only query on the catalogue."""
    print_rows(*open_home(home).fetch_rows(query), output_format)


def print_history(output_format: FormatOption = "table", home: HomeOption = None) -> None:
    """List the builds. A star marks the current one."""
    print_rows(*open_home(home).list_builds(), output_format)


def print_diff(first: int, second: int, home: HomeOption = None) -> None:
    """Show what changed between two builds."""
    print_lines(open_home(home).diff_builds(first, second).format_lines())


def print_lineage(
    asset: Annotated[str, Argument(help="An asset such as pca, or a solution such as centred_k5.")],
    build: BuildOption = None,
    home: HomeOption = None,
) -> None:
    """Show what a result was computed from, as a tree."""
    print_lines(open_home(home).format_lineage(asset, build_id=build))


def write_report(
    output: Annotated[Path, Option("-o", "--output", help="The directory to write in.", file_okay=False)],
    build: BuildOption = None,
    home: HomeOption = None,
) -> None:
    """Save any build's report, its figures as SVG, PNG and PDF, and its tables as CSV and LaTeX."""
    print_lines(
        [f"Wrote {open_home(home).write_report(output, build_id=build)}, with its figures and tables beside it."]
    )


def prune_builds(
    keep: Annotated[int, Option(min=1, help="How many of the latest builds to keep.")] = 10,
    yes: Annotated[bool, Option("--yes", help="Remove without asking.")] = False,
    home: HomeOption = None,
) -> None:
    """Free the space of old builds, after showing which."""
    atlas_home = open_home(home)
    plan = atlas_home.plan_prune(keep_count=keep)
    if not plan.builds and not plan.paths:
        print_lines(["There is nothing to remove."])
        return
    builds = format_count(len(plan.builds), "build")
    if plan.builds:
        builds += f" ({format_truncated_list((build.build_id for build in plan.builds), MAX_LISTED_BUILDS)})"
    print_lines(
        [
            f"To remove: {builds}, and {format_byte_count(plan.byte_count)} of cache, artifacts and run logs.",
            f"To compact: the catalogue and Dagster's databases, now {format_byte_count(plan.database_byte_count)}.",
        ]
    )
    if yes or (sys.stdin.isatty() and confirm("Remove them?")):
        print_lines([f"Removed. Freed {format_byte_count(atlas_home.run_prune(plan))}."])
    else:
        print_lines(["Nothing was removed. Pass --yes to remove them."])


COMMANDS: dict[str, Callable[..., None]] = {
    "sql": print_query,
    "history": print_history,
    "diff": print_diff,
    "lineage": print_lineage,
    "report": write_report,
    "prune": prune_builds,
}
