"""Every setting, and the file `atlas.toml` that stores them."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self

import pydantic
from pydantic import Field, field_validator, model_validator

from assets_pkg._utils.escaping import validate_path_encoding
from assets_pkg.analysis.methods import EXTRA_ROTATIONS, Extraction
from assets_pkg.errors import InputError
from assets_pkg.io.base_model_location import parse_base_model_address, resolve_base_model
from assets_pkg.io.discovery import CONFIG_FILE, DIFFUSERS_STEM, is_standard_file
from assets_pkg.io.gram_file import is_gram_file
from assets_pkg.io.module_filter import ModuleFilter
from assets_pkg.io.settings_file import parse_settings_file, read_settings_text
from assets_pkg.metrics import MetricSetting
from catalog.files import write_atomic
from resources.engines.base import MODAL_SCHEME
from resources.engines.hub import is_hub_address, parse_hub_address
from resources.engines.options import DaskOptions, EngineName, ModalOptions, Options

FACTOR_KEY_PATTERN = re.compile(r"(un)?centred_k\d+/[1-9]\d*")
PATH_KEYS = ("source", "labels", "base_model", "activation_text")
# The settings that are also options of a command.
COMMAND_OPTION_KEYS = ("clusters", "engine", "factors", "labels", "metric", "reference_n", "tolerance")
NO_SOURCE_MESSAGE = "No source is set. Run `lora-atlas build SOURCE`, or `lora-atlas demo`."
EXAMPLE_VALUES = {
    "source": '"adapters" or ["adapters", "hf://ORG/REPO"]',
    "device": '"cpu", "cuda" or "cuda:1"',
    "factor_names": '"centred_k5/1" = "Warmth"',
}

# One location, or a list of several.
Source = str | list[str]


class SelectionOptions(Options):
    """Which adapters in the source form the zoo."""

    include: list[str] = Field(default=[], description="Globs over adapter names. By default, every adapter.")
    exclude: list[str] = Field(default=[], description="Globs over the names of adapters to leave out.")
    checkpoints: bool = Field(default=False, description="Also read the checkpoints of finished training runs.")
    same_base_models: list[str] = Field(default=[], description="Names of base models that have identical weights.")
    base_model: str = Field(default="", description="The base model's directory or Hub name, for results that need it.")


class ComputeOptions(Options):
    """Where and how weights are read. These options do not affect data versions."""

    engine: EngineName = Field(default="local", description="A modal:// source always uses the Modal engine.")
    device: str = Field(
        default="cpu", pattern=r"^(cpu|torch-cpu|cuda(:\d+)?)$", description="cpu, cuda, cuda:N or torch-cpu."
    )
    memory_gb: float = Field(default=2.0, ge=0.25, description="Memory per process for a pass over the weights.")


class AnalysisOptions(Options):
    """The parameters of the analysis. Each is part of the data version of the assets that read it."""

    metric: MetricSetting = Field(
        default="auto", description="auto is output if the initialization of lora_A dominates, and otherwise frobenius."
    )
    activation_text: str = Field(
        default="", description="A text file for the activation metric. By default, samples of the base model."
    )
    activation_rank: int = Field(default=1, ge=1, le=4096, description="The rank of each module's input moment.")
    modules: list[str] = Field(default=[], description="Globs over the modules to analyse. By default, all.")
    exclude_modules: list[str] = Field(default=[], description="Globs over the modules to leave out.")
    label_column: str = Field(default="", description="The column of the labels with the factors. By default, factor.")
    replicate_column: str = Field(
        default="", description="The column of the labels that replicates share. By default, they are found by name."
    )
    clusters: int | None = Field(
        default=None, ge=2, description="The cluster count. By default, the best silhouette's."
    )
    trajectory_checkpoints: int = Field(
        default=200, ge=0, le=5000, description="The most checkpoints to read for the trajectories. 0 reads none."
    )
    tolerance: float = Field(default=0.0, ge=0, le=0.1, description="The maximum error of a cosine. 0 is exact.")
    factors: int | None = Field(
        default=None, ge=1, description="The hypothesis k. By default, the number of labelled factors, or 5."
    )
    reference_n: int = Field(default=1528, ge=10, le=10**9, description="The assumed N that sets the retained k.")
    draws: int = Field(default=500, ge=20, le=20_000, description="Null matrices per cell of the parallel analysis.")
    kaiser: bool = Field(default=True, description="Use Kaiser normalisation in both rotations.")
    extraction: Extraction = Field(default="paf", description="Principal axes, or maximum likelihood.")
    extra_rotations: list[str] = Field(default=[], description="Any of geomin, promax and target.")
    resamples: int = Field(default=200, ge=20, le=2_000, description="Bootstrap resamples for the intervals.")
    seed: int = Field(default=0, ge=0, description="Seeds null draws, rotation starts, resamples and permutations.")
    not_targets: list[str] = Field(default=["Lexicon"], description="Factors in the labels that mean unlabelled.")
    factor_names: dict[str, str] = Field(default={}, description="Names by factor, as in centred_k5/1: Warmth.")

    @property
    def module_filter(self) -> ModuleFilter:
        """The part of the network that is analysed."""
        return ModuleFilter(self.modules, self.exclude_modules)

    @field_validator("extra_rotations")
    @classmethod
    def _validate_rotations(cls, rotations: list[str]) -> list[str]:
        if unknown_names := set(rotations) - set(EXTRA_ROTATIONS):
            raise ValueError(f"{min(unknown_names)!r} is not one of {', '.join(EXTRA_ROTATIONS)}")
        return rotations

    @field_validator("factor_names")
    @classmethod
    def _validate_factor_keys(cls, factor_names: dict[str, str]) -> dict[str, str]:
        for key in factor_names:
            if not FACTOR_KEY_PATTERN.fullmatch(key):
                raise ValueError(f"{key!r} is not a solution and a factor number, such as centred_k5/1")
        return factor_names


class Settings(SelectionOptions, ComputeOptions, AnalysisOptions):
    """The contents of `atlas.toml`, with its paths made absolute."""

    source: Source | None = None
    labels: str | None = None
    modal: ModalOptions = Field(default_factory=ModalOptions)
    dask: DaskOptions = Field(default_factory=DaskOptions)
    settle_seconds: float = Field(default=15.0, ge=0)
    schedule: str = "0 3 * * *"
    timezone: str = "UTC"

    @property
    def sources(self) -> list[str]:
        """The locations in `source`: none, one or several."""
        return list_locations(self.source)

    @property
    def source_text(self) -> str:
        """The locations in `source`, for a message. A single location is unchanged."""
        return format_source(self.source)

    @property
    def is_on_modal(self) -> bool:
        """Whether the source is on a Modal Volume."""
        return any(location.startswith(MODAL_SCHEME) for location in self.sources)

    @property
    def effective_engine(self) -> EngineName:
        """The engine that reads the source."""
        return "modal" if self.is_on_modal else self.engine

    @field_validator("source", mode="before")
    @classmethod
    def _validate_source_type(cls, source: object) -> object:
        if source is not None and not all(isinstance(item, str) for item in _wrap_in_list(source)):
            raise ValueError("expected a string or a list of strings")
        return source

    @model_validator(mode="after")
    def _validate_modal_options(self) -> Self:
        if not self.is_on_modal:
            return self
        if self.engine == "dask":
            raise ValueError(f'engine = "dask" cannot read the Modal Volume {self.source_text}. Use engine = "modal".')
        if self.device.startswith("cuda") and not self.modal.gpu:
            raise ValueError('device = "cuda" on Modal needs a GPU. Set one under [modal], as in gpu = "L4".')
        if self.modal.gpu and not self.device.startswith("cuda"):
            raise ValueError(f'modal.gpu = "{self.modal.gpu}" would be billed but unused. Set device = "cuda" too.')
        return self


def load_settings(path: Path | None, overrides: Mapping[str, object] | None = None) -> Settings:
    """Read and validate the settings.

    Args:
        path: A TOML file, which need not exist. Its relative paths are resolved against its directory.
        overrides: Values that take precedence over the file's.

    Raises:
        InputError: If the file is not valid TOML, or a key or value is invalid.
    """
    saved_values = parse_settings_file(path) if path else {}
    for key in PATH_KEYS:
        if path and key in saved_values:
            saved_values[key] = _resolve_path_setting(key, saved_values[key], path.parent)
    overrides = overrides or {}
    try:
        return Settings.model_validate(saved_values | dict(overrides))
    except pydantic.ValidationError as error:
        messages = (_format_validation_error(details, path, overrides) for details in error.errors())
        raise InputError("\n".join(messages)) from None


def collect_overrides(**arguments: Any) -> dict[str, object]:
    """Return a caller's arguments that are not None, with paths resolved against the working directory."""
    return {
        key: _resolve_path_setting(key, value, Path.cwd()) if key in PATH_KEYS else value
        for key, value in arguments.items()
        if value is not None
    }


def list_relative_path_keys(**arguments: Any) -> list[str]:
    """Return the keys of the path arguments that are neither absolute nor relative to `~`.

    An element of a list of sources has a key such as `source.0`.
    """
    return [
        element_key
        for key in PATH_KEYS
        for element_key, value in _index_elements(key, arguments.get(key)).items()
        if isinstance(value, str | os.PathLike) and value and not os.path.isabs(os.path.expanduser(value))
    ]


def list_locations(source: str | Sequence[str] | None) -> list[str]:
    """Return the locations in a value of the setting `source`."""
    return [source] if isinstance(source, str) and source else list(source or ())


def format_source(source: str | Sequence[str] | None) -> str:
    """Return a value of the setting `source` as text."""
    return ", ".join(list_locations(source))


def save_settings(path: Path, changes: Mapping[str, object], *, relative_keys: Collection[str] = ()) -> None:
    """Update the keys in `changes` and preserve the rest of the file, comments included. A change is saved as UTF-8.

    Args:
        path: A TOML file, which need not exist.
        changes: The new values. None removes a key.
        relative_keys: The keys whose absolute paths are saved relative to the file, so that a copy of the project
            refers to its own files. A path inside the file's directory always is.
    """
    import tomlkit

    old_text = read_settings_text(path)
    document = tomlkit.parse(old_text)
    for key, value in changes.items():
        if key in PATH_KEYS and value:
            saved_paths = [
                _format_saved_location(key, str(location), path.parent, is_relative=element_key in relative_keys)
                for element_key, location in _index_elements(key, value).items()
            ]
            value = saved_paths if len(saved_paths) > 1 else saved_paths[0]
        if value is None or (key in PATH_KEYS and not value):
            document.pop(key, None)
        else:
            document[key] = value
    if (new_text := tomlkit.dumps(document)) != old_text:
        write_atomic(path, new_text.encode())


def validate_paths(settings: Settings) -> None:
    """Raise InputError if a local source, the labels file, a local base model or the activation text is missing."""
    validate_source(settings)
    if settings.labels and not os.path.isfile(settings.labels):
        raise InputError(
            f"The labels file {settings.labels} does not exist. Correct --labels, or pass --labels '' for none."
        )


def validate_source(settings: Settings) -> str:
    """Return `settings.source_text`, which is the path of a Gram file if the source is one.

    Raises:
        InputError: Unless the sources are set, and they and the local files of `base_model` and `activation_text`
            exist and are reachable by the engine.
    """
    if not settings.source:
        raise InputError(NO_SOURCE_MESSAGE)
    for location in settings.sources:
        if settings.effective_engine == "modal":
            validate_modal_location(location)
        elif not is_hub_address(location) and not os.path.exists(location):
            raise InputError(f"The source {location} does not exist. Check the path.")
        if len(settings.sources) > 1 and is_gram_file(location):
            raise InputError(
                f"The Gram file {location} cannot be in a list of sources, since it has no inner products with other "
                "adapters. Pass it alone, or pass its adapters."
            )
    if os.path.isabs(settings.base_model):
        resolve_base_model(settings.base_model)
    if settings.activation_text and not os.path.isfile(settings.activation_text):
        raise InputError(
            f"The file {settings.activation_text} does not exist. Correct `activation_text`, or remove it to use "
            "samples of the base model."
        )
    return settings.source_text


def validate_modal_location(location: str) -> None:
    """Raise InputError unless `location` is on a Modal Volume."""
    if not location.startswith(MODAL_SCHEME):
        kind = "Hub address" if is_hub_address(location) else "local path"
        raise InputError(
            f"Modal cannot read the {kind} {location}. Upload it with `modal volume put`, and name it as "
            f"{MODAL_SCHEME}VOLUME/PATH; or use --engine local."
        )


def resolve_location(location: str | os.PathLike[str], base_directory: Path) -> str | None:
    """Return a Modal or Hub address, an absolute path whose symbolic links are preserved, or None for "".

    A standard adapter file such as `adapter_model.safetensors` resolves to its directory, which holds its config.

    Raises:
        InputError: If the path is not valid UTF-8, or the Hub address is invalid.
    """
    location = os.fspath(location)
    if location.startswith(MODAL_SCHEME):
        location = location.rstrip("/")
    elif is_hub_address(location):
        try:
            location = str(parse_hub_address(location))
        except ValueError as error:
            raise InputError(str(error)) from None
    elif location:
        location = _normalize_path(base_directory / os.path.expanduser(location))
    validate_path_encoding(location)
    directory, file_name = os.path.split(location)
    # A diffusers file needs no config, and its directory may hold other adapters.
    is_standalone = file_name.startswith(DIFFUSERS_STEM) and not os.path.exists(os.path.join(directory, CONFIG_FILE))
    return directory if is_standard_file(file_name) and not is_standalone else location or None


def _resolve_path_setting(key: str, value: object, base_directory: Path) -> object:
    """Resolve a value of one of PATH_KEYS. A value of the wrong type is returned as it is, for pydantic to reject."""
    elements = _wrap_in_list(value) if key == "source" else [value]
    locations = [os.fspath(element) for element in elements if isinstance(element, str | os.PathLike)]
    if len(locations) < len(elements):
        return value
    if key == "source":
        sources = list(dict.fromkeys(filter(None, (resolve_location(item, base_directory) for item in locations))))
        return sources if len(sources) > 1 else next(iter(sources), None)
    [location] = locations
    if key == "labels":
        return resolve_location(location, base_directory)
    if key == "base_model" and parse_base_model_address(location, base_directory):
        return location
    return resolve_location(location, base_directory) or ""


def _wrap_in_list(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _index_elements(key: str, value: object) -> dict[str, object]:
    elements = _wrap_in_list(value)
    return {key: elements[0]} if len(elements) == 1 else {f"{key}.{index}": item for index, item in enumerate(elements)}


def _format_saved_location(key: str, location: str, home_directory: Path, *, is_relative: bool) -> str:
    if not os.path.isabs(location):
        return location
    saved_path = _format_saved_path(Path(location), home_directory, is_relative=is_relative)
    # Without the prefix, the path would be read as a Hub id if its directory were removed.
    return f"./{saved_path}" if key == "base_model" and not saved_path.startswith(("/", ".")) else saved_path


def _normalize_path(path: Path) -> str:
    """Make `path` absolute. As for the operating system, `..` after a symbolic link is the parent of its target."""
    normalized = Path()
    for part in path.absolute().parts:
        if part != "..":
            normalized /= part
        else:
            normalized = Path(os.path.realpath(normalized) if normalized.is_symlink() else normalized).parent
    return str(normalized)


def _format_saved_path(location: Path, home_directory: Path, *, is_relative: bool) -> str:
    real_directory = Path(os.path.realpath(home_directory))
    for directory in (home_directory, real_directory):
        if location.is_relative_to(directory):
            return str(location.relative_to(directory))
    return os.path.relpath(location, real_directory) if is_relative else str(location)


def _format_validation_error(details: Mapping[str, Any], path: Path | None, overrides: Mapping[str, object]) -> str:
    key_parts = [str(part) for part in details["loc"]]
    if not key_parts:
        return f"{path or 'Invalid settings'}: {details['ctx']['error']}"
    key = ".".join(key_parts)
    subject = f"{path}: `{key}`"
    if key_parts[0] in overrides:
        subject = f"`{key}` / --{key.replace('_', '-')}" if key in COMMAND_OPTION_KEYS else f"`{key}`"
    if details["type"] == "extra_forbidden":
        return f"{subject} is not a setting. {_suggest_key(key_parts)}"
    example = EXAMPLE_VALUES.get(key_parts[0])
    remedy = f"Expected a value like {example}" if example else details["msg"].replace("Input", "The value")
    return f"{subject} cannot be {details['input']!r}. {remedy}."


def _suggest_key(key_parts: list[str]) -> str:
    if key_parts[-1] in Settings.model_fields:
        return f"Move `{key_parts[-1]}` above the first [table]."
    key = ".".join(key_parts)
    valid_keys = [
        *Settings.model_fields,
        *(f"modal.{name}" for name in ModalOptions.model_fields),
        *(f"dask.{name}" for name in DaskOptions.model_fields),
    ]
    matches = [name for name in valid_keys if name.endswith(f".{key}")]
    matches = matches or get_close_matches(key.lower(), valid_keys, n=1, cutoff=0.5)
    return f"Did you mean `{matches[0]}`?" if matches else f"Valid keys: {', '.join(valid_keys)}."
