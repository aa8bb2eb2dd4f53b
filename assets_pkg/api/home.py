"""Build, query and use a home.

Each method imports what it needs when it is called, so that a query does not wait for Dagster or SciPy to load.
"""

import signal
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from assets_pkg.api.arguments import (
    PathArgument,
    SourceArgument,
    convert_boolean,
    convert_integer,
    convert_path,
    convert_to_builtins,
    validate_path,
    validate_source_argument,
    validate_type,
)
from assets_pkg.errors import InputError
from assets_pkg.home import Home
from catalog.publishing import Catalog
from catalog.querying import HISTORY_QUERY, QueryParameters, QueryResult, run_query, run_query_to_frame

if TYPE_CHECKING:
    import dagster as dg
    import pandas as pd

    from assets_pkg.assets.prune import PrunePlan
    from assets_pkg.config import Settings
    from assets_pkg.operations.build import BuildResult
    from assets_pkg.operations.compare import ComparisonResult
    from assets_pkg.operations.diff import BuildDiff
    from assets_pkg.operations.export import ExportResult
    from assets_pkg.operations.projection import ProjectionResult
    from assets_pkg.operations.steer import SteeringResult
    from assets_pkg.operations.ui import UiCommand


def open_home(directory: PathArgument | None = None) -> AtlasHome:
    """Return the home at `directory`, or else at $LORA_ATLAS_HOME or ./atlas. The first build creates it."""
    validate_path("directory", directory, is_optional=True)
    return AtlasHome(Home.resolve(directory))


def build_definitions(
    home_directory: PathArgument | None = None, resource_overrides: Mapping[str, object] | None = None
) -> dg.Definitions:
    """Return a home's Dagster definitions, to merge with your own or to call `load_asset_value` on.

    Args:
        home_directory: By default, $LORA_ATLAS_HOME or ./atlas.
        resource_overrides: Resources that replace or join ours, by resource key.
    """
    from assets_pkg import definitions

    validate_path("home_directory", home_directory, is_optional=True)
    return definitions.build_definitions(home_directory, resource_overrides)


class AtlasHome:
    """One zoo's settings, results and history. It holds no open file, so it always sees the latest build.

    Every method raises `InputError` or `QueryError` for invalid input, and `CatalogError` if the catalogue
    cannot be read or written.
    """

    def __init__(self, home: Home) -> None:
        self._home = home
        self._catalog = Catalog(home.directory)

    def __repr__(self) -> str:
        return f"AtlasHome({str(self.directory)!r})"

    @property
    def directory(self) -> Path:
        """The home's absolute path."""
        return self._home.directory

    def run_build(
        self,
        source: SourceArgument | None = None,
        *,
        labels: PathArgument | None = None,
        force: bool = False,
        **settings: object,
    ) -> BuildResult:
        """Bring every result up to date. The arguments are saved in `atlas.toml`; None keeps the saved value.

        Args:
            source: A directory of adapters, an `hf://` or `modal://` address, or a list of them; or a Gram file.
            labels: A labels file, or "" to remove the saved one.
            force: Run and record a build even if nothing has changed. Otherwise the current build is then returned.
            **settings: Any other key of `atlas.toml`, such as `factors=5` or `tolerance=0.005`.
        """
        from assets_pkg.assets.execution.build_stamp import is_up_to_date
        from assets_pkg.config import collect_overrides, list_relative_path_keys
        from assets_pkg.operations.build import (
            hold_settings_lock,
            load_build_settings,
            read_build_result,
            save_settings_with_rollback,
        )

        validate_source_argument(source, is_optional=True)
        validate_path("labels", labels, is_optional=True)
        force = convert_boolean("force", force)
        overrides = convert_to_builtins(collect_overrides(source=source, labels=labels, **settings))
        relative_keys = list_relative_path_keys(source=source, labels=labels, **settings)
        if not self._catalog.store_directory.exists():  # invalid arguments must not create a home
            self._validate_schedule(load_build_settings(self._home, overrides))
        self._catalog.validate_format()
        with hold_settings_lock(self._home):
            build_settings = load_build_settings(self._home, overrides)
            is_run_needed = force or not is_up_to_date(self._home, build_settings)
            if is_run_needed:
                self._validate_schedule(build_settings)
            with save_settings_with_rollback(self._home, overrides, relative_keys):
                run_id = self._execute_build(build_settings) if is_run_needed else None
            return read_build_result(self._home, run_id)

    def _validate_schedule(self, settings: Settings) -> None:
        from assets_pkg.assets.automation import validate_schedule

        validate_schedule(self._home, settings)

    def _execute_build(self, settings: Settings) -> str:
        from assets_pkg import definitions
        from assets_pkg.assets.execution.launching import execute_build

        with _restore_sigterm_handler():
            return execute_build(self._home, definitions.build_definitions(self.directory, settings=settings))

    def run_demo(self) -> BuildResult:
        """Write a synthetic zoo of 134 adapters into the home, and build it."""
        from assets_pkg.operations.demo import prepare_demo

        source, labels = prepare_demo(self._home)
        return self.run_build(source, labels=labels)

    def run_query(self, query: str, parameters: QueryParameters | None = None) -> pd.DataFrame:
        """Run one read-only SQL query on the catalogue. `parameters` are the values of its `?` or `$name`."""
        validate_type("query", query, str, "a str of SQL")
        with self._catalog.open_reader() as connection:
            return run_query_to_frame(connection, query, convert_to_builtins(parameters))

    def fetch_rows(self, query: str, parameters: QueryParameters | None = None) -> QueryResult:
        """Like `run_query`, but return the column names and the rows as tuples, without importing pandas."""
        validate_type("query", query, str, "a str of SQL")
        with self._catalog.open_reader() as connection:
            return run_query(connection, query, convert_to_builtins(parameters))

    def list_builds(self) -> QueryResult:
        """Return one row per build, oldest first. A star marks the current build."""
        return self.fetch_rows(HISTORY_QUERY)

    def diff_builds(self, first_build_id: int, second_build_id: int) -> BuildDiff:
        """Return what changed between two builds: adapters, labels, settings, spectrum and factors."""
        from assets_pkg.operations.diff import diff_builds

        first_build_id = convert_integer("first_build_id", first_build_id)
        second_build_id = convert_integer("second_build_id", second_build_id)
        return diff_builds(self._home, first_build_id, second_build_id)

    def format_lineage(self, name: str, *, build_id: int | None = None) -> list[str]:
        """Return the lines of an asset's or a solution's lineage tree, in the current or given build."""
        from catalog.lineage import format_lineage_tree
        from catalog.reading import BuildReader

        validate_type("name", name, str, 'a str such as "pca" or "centred_k5"')
        build_id = None if build_id is None else convert_integer("build_id", build_id)
        with self._catalog.open_reader() as connection:
            return format_lineage_tree(BuildReader.open(connection, build_id), name)

    def write_report(self, output_directory: PathArgument, *, build_id: int | None = None) -> Path:
        """Write the current or given build's report, with each figure and table as files. Return the report's path."""
        from assets_pkg.report.build_summary import BuildSummary
        from assets_pkg.report.page import write_report_files
        from catalog.reading import BuildReader

        output_directory = convert_path("output_directory", output_directory)
        if output_directory.is_file():
            raise InputError(f"output_directory={output_directory} is a file; expected a new or existing directory.")
        build_id = None if build_id is None else convert_integer("build_id", build_id)
        with self._catalog.open_reader() as connection:
            return write_report_files(BuildSummary(BuildReader.open(connection, build_id)), output_directory)

    def export_direction(
        self,
        direction: str,
        *,
        output_directory: PathArgument,
        rank: int | None = None,
        strength: float | None = None,
        target_kl: float | None = None,
        reverse: bool = False,
        prompts: PathArgument | None = None,
        base_model: PathArgument | None = None,
        engine: str | None = None,
    ) -> ExportResult:
        """Write a direction of the current build as an adapter.

        Args:
            direction: A name in the view `directions`, such as "pc1", "axis/E" or "centred_k5/1", or any
                "contrast/COLUMN/A/B". Under the `output` metric, components and factors are refused.
            output_directory: A new or empty directory outside the zoo.
            rank: Keep the best approximation of this rank. By default, a sum of LoRAs is exact, and any other module
                gets rank 64, or the largest rank of a LoRA in the zoo if that is higher.
            strength: The update's Frobenius norm, in mean adapter norms over the selected modules. It may be negative.
                The default is 1.
            target_kl: Instead of `strength`, the mean KL divergence per token from the base model, in nats.
            reverse: Whether to negate the direction.
            prompts: A file of the prompts on which `target_kl` is measured. By default, built-in ones.
            base_model: The directory or Hub name of the model for `target_kl`. By default, the saved one.
            engine: Overrides the saved engine.
        """
        from assets_pkg.operations.export import export_direction

        validate_type("direction", direction, str, 'a str such as "pc1" or "centred_k5/1"')
        output_directory = convert_path("output_directory", output_directory)
        validate_path("base_model", base_model, is_optional=True)
        return export_direction(
            self._home,
            direction,
            output_directory,
            rank=rank,
            strength=strength,
            target_kl=target_kl,
            reverse=convert_boolean("reverse", reverse),
            prompts_path=None if prompts is None else convert_path("prompts", prompts),
            base_model=base_model,
            engine=engine,
        )

    def project_adapters(
        self,
        locations: PathArgument | Iterable[PathArgument],
        *,
        base_model: PathArgument | None = None,
        engine: str | None = None,
    ) -> ProjectionResult:
        """Score other adapters on the current build's directions, and find their nearest neighbours.

        Args:
            locations: Adapters, or directories of them, as paths or addresses.
            base_model: Their base model, for the kinds that need it. By default, the saved one.
            engine: Overrides the saved engine.
        """
        from assets_pkg.operations.projection import project_adapters

        if isinstance(locations, str | PathLike):
            locations = [locations]
        validate_type("locations", locations, Iterable, "a path or a list of paths")
        locations = list(locations)
        for index, location in enumerate(locations):
            validate_path(f"locations[{index}]", location)
        validate_path("base_model", base_model, is_optional=True)
        return project_adapters(self._home, locations, base_model=base_model, engine=engine)

    def compare_with(self, other_home: PathArgument | AtlasHome, *, engine: str | None = None) -> ComparisonResult:
        """Compare this zoo with a control or a replicate, and add the result to the catalogue and the report."""
        from assets_pkg.operations.compare import compare_homes

        validate_type("other_home", other_home, (str, PathLike, AtlasHome), "a path or an AtlasHome")
        other = other_home._home if isinstance(other_home, AtlasHome) else Home.resolve(other_home)
        return compare_homes(self._home, other, engine=engine)

    def steer_model(
        self,
        direction: str,
        *,
        prompts: PathArgument | Iterable[str] | None = None,
        strengths: Iterable[float] | None = None,
        base_model: PathArgument | None = None,
        max_tokens: int = 64,
        rank: int | None = None,
        seed: int = 0,
        engine: str | None = None,
    ) -> SteeringResult:
        """Run the base model along a direction and a random control. Add the result to the catalogue and the report.

        Args:
            direction: As for `export_direction`.
            prompts: A file of prompts, or a list of them. By default, eight neutral ones.
            strengths: In mean adapter norms. By default, those of each sign that give 0.05, 0.25 and 1 nats per token.
            base_model: A directory or a Hub name. By default, the setting `base_model`.
            max_tokens: The limit on the tokens in a response.
            rank: Apply the best approximation of this rank. By default, the update is exact if it fits in 2 GB.
            seed: Seeds the sampling and the control.
            engine: Overrides the saved engine. The model itself runs on this machine, on the setting `device`.
        """
        from assets_pkg.api.steering import convert_prompts, convert_strengths
        from assets_pkg.operations.steer import steer_model

        validate_type("direction", direction, str, 'a str such as "pc1" or "centred_k5/1"')
        validate_path("base_model", base_model, is_optional=True)
        return steer_model(
            self._home,
            direction,
            prompts=convert_prompts(prompts),
            strengths=convert_strengths(strengths),
            base_model=None if base_model is None else str(base_model),
            max_token_count=convert_integer("max_tokens", max_tokens, minimum=1, maximum=2**31 - 1),
            rank=None if rank is None else convert_integer("rank", rank, minimum=1),
            seed=convert_integer("seed", seed, minimum=0, maximum=2**32 - 1),
            engine=engine,
        )

    def plan_prune(self, *, keep_count: int = 10) -> PrunePlan:
        """Return what `run_prune` would remove to keep the latest `keep_count` builds and the current one."""
        from assets_pkg.assets.prune import plan_prune

        keep_count = convert_integer("keep_count", keep_count)
        return plan_prune(self._home, keep_count)

    def run_prune(self, plan: PrunePlan) -> int:
        """Remove what `plan` lists, except files that a later build needs. Return the number of bytes freed."""
        from assets_pkg.assets.prune import PrunePlan, run_prune

        validate_type("plan", plan, PrunePlan, "the PrunePlan from plan_prune()")
        return run_prune(self._home, plan)

    def prepare_ui(self, *, port: int = 3000) -> UiCommand:
        """Validate the settings and the port, and return the command that serves the Dagster UI and its daemon."""
        from assets_pkg.assets.execution.instance import open_instance
        from assets_pkg.config import load_settings
        from assets_pkg.operations.ui import build_ui_command

        port = convert_integer("port", port, minimum=1, maximum=65535)
        settings = load_settings(self._home.settings_path)
        self._validate_schedule(settings)
        command = build_ui_command(self._home, settings, port)
        self._home.create()
        with open_instance(self._home):
            return command


@contextmanager
def _restore_sigterm_handler() -> Iterator[None]:
    """A Dagster run in the main thread leaves SIGINT's handler installed for SIGTERM."""
    original_handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        # None is a handler that was installed outside Python, and cannot be reinstalled.
        if original_handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, original_handler)
