"""Open the current build of a home, and locate its adapters' weights in the source."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg.compute.adapter_index import AdapterIndex, index_adapters
from assets_pkg.compute.cache import Cache
from assets_pkg.compute.executor import ShardExecutor, open_executor
from assets_pkg.compute.zoo import Zoo, hash_adapters, verify_content_hashes
from assets_pkg.config import SelectionOptions, Settings, collect_overrides, load_settings
from assets_pkg.errors import InputError
from assets_pkg.home import Home
from assets_pkg.io.validation import group_by_initialization
from assets_pkg.report.build_summary import BuildSummary
from catalog.publishing import Catalog
from catalog.reading import BuildReader, LabelledMatrix
from catalog.rows.hub import read_hub_commits

# Another home's values for these are neither used nor validated.
IGNORED_ENGINE_SETTINGS = {"engine": "local", "device": "cpu", "modal": {}, "dask": {}}


class _ReadOnlyCache(Cache):
    """Skips all writes."""

    def put[T](self, key: str, value: T, value_type: type[T]) -> None:
        pass


@dataclass(frozen=True)
class BuildContext:
    """A build's results, and the means to read weights. It is valid only inside `open_current_build`.

    Attributes:
        home: The home of the build.
        summary: The results.
        settings: The current contents of `atlas.toml`, which give the source and the engine options.
        executor: Runs passes over weights, with the home's cache.
    """

    home: Home
    summary: BuildSummary
    settings: Settings
    executor: ShardExecutor

    @property
    def build_id(self) -> int:
        """The build's number."""
        return self.summary.build.build_id

    def get_source(self) -> str:
        """Return the location of the adapters, or raise an InputError if `atlas.toml` has none."""
        if not self.settings.source:
            raise InputError(
                f"{self.home.settings_path} sets no `source`, so the weights of build {self.build_id} cannot be found. "
                "Set it to the directory of the adapters, or run `lora-atlas build SOURCE`."
            )
        return self.settings.source_text

    def resolve_base_model(self, base_model: str | os.PathLike[str] | None) -> str:
        """Return a caller's `base_model`, resolved as the setting is; or else the home's, which may be ""."""
        if base_model is not None:
            return str(collect_overrides(base_model=base_model)["base_model"])
        return self.settings.base_model or self.recorded_selection.base_model

    @property
    def recorded_selection(self) -> SelectionOptions:
        """The options that selected the build's adapters. A Launchpad run can override those in `atlas.toml`."""
        values = self.settings.model_dump() | self.summary.build.settings
        # Like the source, the base model may have moved. The content hashes verify that it is the same one.
        recorded_base_model = self.summary.build.settings.get("base_model")
        values["base_model"] = (self.settings.base_model or recorded_base_model) if recorded_base_model else ""
        return SelectionOptions(**{key: values[key] for key in SelectionOptions.model_fields})

    @property
    def same_base_models(self) -> list[str]:
        """The base models that the build or `atlas.toml` declares identical, for comparisons with other adapters."""
        return [*self.recorded_selection.same_base_models, *self.settings.same_base_models]


@dataclass(frozen=True)
class BuildAdapters:
    """The adapters of a build, verified to be unchanged since.

    Attributes:
        zoo: The adapters with a non-zero update, sorted by name.
        index: Every selected adapter, including those with a zero update.
    """

    zoo: Zoo
    index: AdapterIndex

    def match_initializations(self, other_samples: Sequence[dict[str, Array]]) -> list[bool] | None:
        """Return whether each other adapter shares its random initialization of lora_A with one of these adapters.

        An other adapter without a usable sample counts as sharing it. The result is None if either set has no usable
        sample at all.
        """
        own_count = len(self.index.adapters)
        groups = group_by_initialization([*self.index.initialization_samples, *other_samples])
        group_by_index = {index: group_index for group_index, group in enumerate(groups) for index in group}
        own_groups = {group for index, group in group_by_index.items() if index < own_count}
        other_groups = [group_by_index.get(own_count + index) for index in range(len(other_samples))]
        if not own_groups or set(other_groups) == {None}:
            return None
        return [group is None or group in own_groups for group in other_groups]


@contextmanager
def open_current_build(home: Home, engine: str | None = None) -> Iterator[BuildContext]:
    """Yield the build that the `main` views show. `engine` overrides the one in `atlas.toml`."""
    settings = load_settings(home.settings_path, {"engine": engine} if engine else {})
    with (
        Catalog(home.directory).open_reader() as connection,
        open_executor(settings, home.cache_directory) as executor,
    ):
        yield BuildContext(home, BuildSummary(BuildReader.open(connection)), settings, executor)


@contextmanager
def open_other_build(other_home: Home, executor: ShardExecutor) -> Iterator[BuildContext]:
    """Yield the current build of a home that may be someone else's, and is only read.

    Its weights are read with the engine, device and memory budget of `executor`.
    """
    settings = load_settings(other_home.settings_path, IGNORED_ENGINE_SETTINGS)
    other_executor = copy(executor)
    other_executor.cache = _ReadOnlyCache(other_home.cache_directory)
    with Catalog(other_home.directory).open_reader() as connection:
        yield BuildContext(other_home, BuildSummary(BuildReader.open(connection)), settings, other_executor)


def load_build_adapters(context: BuildContext) -> BuildAdapters:
    """Index and hash the source, and verify that it still contains the build's adapters.

    Raises:
        InputError: If the build is of a Gram file, no source is set, or every update is zero.
        SourceChangedError: If an adapter has changed or is missing.
    """
    nonzero_rows = [row for row in context.summary.adapters if row.norm > 0]
    if not nonzero_rows:
        raise InputError(f"Every adapter of build {context.build_id} is all zero. Check that they were trained.")
    expected_hashes = {row.adapter: row.content_hash for row in nonzero_rows if row.content_hash}
    if len(expected_hashes) < len(nonzero_rows):
        raise InputError(
            f"The source of build {context.build_id} is a Gram file, which has no weights. Build from the adapters."
        )
    source = context.get_source()
    index = index_adapters(
        context.executor,
        context.settings.sources,
        context.recorded_selection,
        commits=read_hub_commits(context.summary.build),
    )
    zoo = verify_content_hashes(
        hash_adapters(context.executor, index),
        expected_hashes,
        source=source,
        remedy=f"Build {context.build_id} is out of date. Run `lora-atlas build` first.",
    )
    return BuildAdapters(zoo, index)


def select_analysed_zoo(zoo: Zoo, summary: BuildSummary) -> Zoo:
    """Return the build's `zoo` with its module filter, and without the adapters that are zero in those modules."""
    analysed_names = set(summary.gram.row_labels)
    if not analysed_names:
        raise InputError(
            f"Every adapter of build {summary.build.build_id} is all zero in the selected modules. "
            "Change `modules` or `exclude_modules`, and build again."
        )
    names = [name for name in zoo.names if name in analysed_names]
    return zoo.filter_modules(summary.module_filter).select_by_name(names)


def has_whole_frobenius_norms(summary: BuildSummary) -> bool:
    """Return whether the build analysed the Frobenius metric on all modules, so that `Zoo.norms` are its norms."""
    return summary.metric == "frobenius" and not summary.module_filter.is_active


def read_norms(gram: LabelledMatrix, names: Sequence[str]) -> Array:
    """Return the norms of the adapters `names` in `gram`, shape (n,), with 0 for those that it omits."""
    squared_norms = dict(zip(gram.row_labels, gram.values.diagonal(), strict=True))
    return np.sqrt([max(0.0, squared_norms.get(name, 0.0)) for name in names])
