"""Commands that compute: demo, build, gram and ui."""

import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from assets_pkg._utils.formatting import format_count
from assets_pkg.cli.log_handler import logger
from assets_pkg.cli.options import BaseModelOption, EngineOption, HomeOption, ToleranceOption, open_home
from assets_pkg.cli.printing import print_lines
from assets_pkg.metrics import Metric, MetricSetting

if TYPE_CHECKING:
    from assets_pkg.operations.build import BuildResult

SOURCE_HELP = (
    "Adapters or directories of them, hf://ORG/REPO[@REVISION][/PATH] or modal://VOLUME/PATH; "
    "or one Gram (.npz or .csv)."
)
ModulesOption = Annotated[
    list[str] | None,
    Option(help="Analyse only these modules, such as '*mlp*'; '' for all. Repeatable.", metavar="GLOB"),
]
ExcludeModulesOption = Annotated[list[str] | None, Option(help="Leave out these modules. Repeatable.", metavar="GLOB")]


def run_demo(home: HomeOption = None) -> None:
    """Write a small synthetic zoo, and build it."""
    _print_build_result(open_home(home).run_demo())


def run_build(
    source: Annotated[list[str] | None, Argument(help=f"{SOURCE_HELP} By default, the last ones.")] = None,
    labels: Annotated[
        str | None, Option(help="A CSV, TSV or JSON file of labels; '' for none.", metavar="FILE")
    ] = None,
    factors: Annotated[int | None, Option(help="The hypothesis k.  [default: the labelled factors, or 5]")] = None,
    reference_n: Annotated[int | None, Option(help="The N that sets the retained k.  [default: 1528]")] = None,
    label_column: Annotated[
        str | None, Option(help="The column of the labels with the factors.  [default: factor]", metavar="NAME")
    ] = None,
    replicate_column: Annotated[
        str | None, Option(help="The column that replicates share.  [default: found by name]", metavar="NAME")
    ] = None,
    clusters: Annotated[int | None, Option(help="The cluster count.  [default: the best silhouette's]")] = None,
    metric: Annotated[
        MetricSetting | None,
        Option(help="How adapters are compared. auto uses output if seeds dominate.  [default: auto]"),
    ] = None,
    base_model: BaseModelOption = None,
    modules: ModulesOption = None,
    exclude_modules: ExcludeModulesOption = None,
    tolerance: ToleranceOption = None,
    engine: EngineOption = None,
    force: Annotated[bool, Option("--force", help="Run and record a build even if nothing has changed.")] = False,
    home: HomeOption = None,
) -> None:
    """Bring every result up to date. Options are saved in the home."""
    result = open_home(home).run_build(
        source or None,
        labels=labels,
        force=force,
        factors=factors,
        reference_n=reference_n,
        label_column=label_column,
        replicate_column=replicate_column,
        clusters=clusters,
        metric=metric,
        base_model=base_model,
        modules=_collect_globs(modules),
        exclude_modules=_collect_globs(exclude_modules),
        tolerance=tolerance,
        engine=engine,
    )
    _print_build_result(result)


def write_gram(
    source: Annotated[list[str], Argument(help=SOURCE_HELP)],
    output: Annotated[Path, Option("-o", "--output", help="The .npz to write.", dir_okay=False)],
    metric: Annotated[Metric | None, Option(help="The inner product.  [default: frobenius]")] = None,
    base_model: BaseModelOption = None,
    modules: ModulesOption = None,
    exclude_modules: ExcludeModulesOption = None,
    tolerance: ToleranceOption = None,
    engine: EngineOption = None,
    settings: Annotated[Path | None, Option(help="A file like atlas.toml.", exists=True, dir_okay=False)] = None,
) -> None:
    """Compute the Gram alone, with no home."""
    from assets_pkg.api.gram import compute_gram

    gram = compute_gram(
        source,
        metric=metric,
        base_model=base_model,
        modules=_collect_globs(modules),
        exclude_modules=_collect_globs(exclude_modules),
        tolerance=tolerance,
        engine=engine,
        settings_path=settings,
        output_path=output,
    )
    accuracy = f", with every cosine within {gram.error_bound:.1e} of exact" if gram.error_bound else ""
    kind = "" if gram.metric == "frobenius" else f"{gram.metric} "
    print_lines([f"Wrote the {kind}Gram of {format_count(len(gram.names), 'adapter')} to {output}{accuracy}."])


def serve_ui(port: Annotated[int, Option(min=1, max=65535)] = 3000, home: HomeOption = None) -> None:
    """Serve the Dagster UI, and rebuild when inputs change."""
    atlas_home = open_home(home)
    command = atlas_home.prepare_ui(port=port)
    logger.info("Starting the UI for %s at %s. Ctrl-C stops it.", atlas_home.directory, command.url)
    os.chdir(command.working_directory)
    # A shell script's background job ignores SIGINT, and Dagster would then ignore SIGTERM too.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.execve(command.arguments[0], command.arguments, command.environment)


def _collect_globs(globs: list[str] | None) -> list[str] | None:
    """Return None if the option is absent, which keeps the saved value. An empty glob clears it."""
    return [glob for glob in globs if glob] if globs else None


def _print_build_result(result: "BuildResult") -> None:
    summary_lines = result.summary.split("\n")
    print_lines([*summary_lines, "", f"Report: {result.report_path}", f"Catalogue: {result.catalog_path}"])


COMMANDS: dict[str, Callable[..., None]] = {"demo": run_demo, "build": run_build, "gram": write_gram, "ui": serve_ui}
