"""Measure the training runs in a directory, with no home and no Dagster."""

from assets_pkg.analysis.trajectories import Trajectories
from assets_pkg.api.arguments import (
    PathArgument,
    SourceArgument,
    convert_path,
    convert_to_builtins,
    validate_path,
    validate_source_argument,
)
from assets_pkg.errors import InputError


def compute_trajectories(
    source: SourceArgument,
    *,
    metric: str | None = None,
    engine: str | None = None,
    settings_path: PathArgument | None = None,
    **settings: object,
) -> Trajectories:
    """Measure how each run's update moved from checkpoint to checkpoint.

    Each unusable checkpoint is left out, and logged as a warning.

    Args:
        source: A directory of adapters, an `hf://` or `modal://` address, or a list of them.
        metric: The metric of the scores: "auto", the default, "frobenius" or "output". The rest is Frobenius.
        engine: "local", "modal" or "dask".
        settings_path: A file like `atlas.toml`. The other arguments take precedence over it.
        **settings: Any other key of `atlas.toml`, such as `modules=["*mlp*"]` or `trajectory_checkpoints=500`.

    Returns:
        The p points of all runs; `scores` has shape (p, m), for the m leading principal components of the zoo.

    Raises:
        InputError: If an option or a member of the zoo is invalid.
        NotApplicableError: If no run has two usable points, or the source is a Gram file.
        EngineError: If the engine cannot reach the files or finish the work.
    """
    from assets_pkg.config import collect_overrides, load_settings
    from assets_pkg.operations.trajectories import compute_source_trajectories

    validate_source_argument(source)
    validate_path("labels", settings.get("labels"), is_optional=True)
    settings_path = None if settings_path is None else convert_path("settings_path", settings_path)
    if settings_path is not None and not settings_path.is_file():
        raise InputError(f"The settings file {settings_path} does not exist. Check the path.")
    overrides = collect_overrides(source=source, metric=metric, engine=engine, **settings)
    return compute_source_trajectories(load_settings(settings_path, convert_to_builtins(overrides)))
