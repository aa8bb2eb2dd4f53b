"""Merge adapters, with no home and no Dagster."""

import os
from collections.abc import Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING

from assets_pkg.api.arguments import PathArgument, convert_path, convert_to_builtins, validate_path, validate_type
from assets_pkg.errors import InputError

if TYPE_CHECKING:
    from assets_pkg.operations.merge import MergeResult

MAX_WEIGHT = 1e30

type WeightedAdapters = (
    PathArgument | Mapping[str, float] | Mapping[Path, float] | Iterable[PathArgument | tuple[PathArgument, float]]
)


def merge_adapters(
    adapters: WeightedAdapters,
    *,
    output_directory: PathArgument,
    rank: int | None = None,
    base_model: PathArgument | None = None,
    engine: str | None = None,
    settings_path: PathArgument | None = None,
    **settings: object,
) -> MergeResult:
    """Write the weighted sum of adapters' weight updates as one LoRA.

    Args:
        adapters: Paths or addresses, each alone for a weight of 1 or as (path, weight); or a mapping from them to
            weights. Every adapter in a directory gets the directory's weight.
        output_directory: A new or empty directory.
        rank: Keep the best approximation of this rank. By default, a sum of LoRAs is exact, and any other module gets
            rank 64, or the largest rank of a LoRA in the sum if that is higher.
        base_model: The directory or Hub name of the model before fine-tuning, for the kinds that need it.
        engine: "local", "modal" or "dask".
        settings_path: A file like `atlas.toml`. The other arguments take precedence over it.
        **settings: Any other key of `atlas.toml`, such as `memory_gb=8` or `modules=["*mlp*"]`.

    Raises:
        InputError: If an argument or an adapter is invalid, the adapters are not comparable, or their sum is zero.
        EngineError: If the engine cannot reach the files or finish the work.
    """
    from assets_pkg.config import collect_overrides, load_settings, validate_source
    from assets_pkg.operations import merge

    weighted_locations = _convert_adapters(adapters)
    output_directory = convert_path("output_directory", output_directory)
    validate_path("base_model", base_model, is_optional=True)
    settings_path = None if settings_path is None else convert_path("settings_path", settings_path)
    if settings_path is not None and not settings_path.is_file():
        raise InputError(f"The settings file {settings_path} does not exist. Check the path.")
    arguments = settings | {"source": [location for location, _ in weighted_locations]}
    overrides = collect_overrides(base_model=base_model, engine=engine, **arguments)
    resolved_settings = load_settings(settings_path, convert_to_builtins(overrides))
    validate_source(resolved_settings)
    return merge.merge_adapters(weighted_locations, output_directory, resolved_settings, rank)


def _convert_adapters(adapters: WeightedAdapters) -> list[tuple[str, float]]:
    from assets_pkg.config import resolve_location

    if isinstance(adapters, str | os.PathLike):
        adapters = [adapters]
    validate_type("adapters", adapters, Iterable, "a list of paths or of (path, weight), or a mapping")
    weighted_locations = []
    for index, item in enumerate(adapters.items() if isinstance(adapters, Mapping) else adapters):
        path, weight = item if isinstance(item, tuple | list) and len(item) == 2 else (item, 1.0)
        validate_path(f"adapters[{index}]", path)
        location = resolve_location(path, Path.cwd())
        if location is None:
            raise InputError(f"adapters[{index}] is empty; expected the path or address of an adapter.")
        if not _is_valid_weight(weight):
            raise InputError(
                f"The weight of {location} is {weight!r}; expected a number with abs(weight) < {MAX_WEIGHT:g}, "
                "such as 0.5 or -1."
            )
        weighted_locations.append((location, float(weight)))
    if not weighted_locations:
        raise InputError("`adapters` is empty. Pass at least one adapter, or a directory of adapters.")
    return weighted_locations


def _is_valid_weight(weight: object) -> bool:
    try:
        return isinstance(weight, Real) and not isinstance(weight, bool) and abs(float(weight)) < MAX_WEIGHT
    except OverflowError:
        return False
