"""A home: the directory that holds one zoo's settings, results and history."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from assets_pkg._utils.escaping import validate_path_encoding
from assets_pkg.errors import InputError

HOME_VARIABLE = "LORA_ATLAS_HOME"
DEFAULT_HOME = "atlas"
# What lora-atlas overwrites or deletes in a home.
RESERVED_NAMES = ("report.html", "catalog.duckdb", "store", "cache", "artifacts", "dagster", "demo")
MARKER_NAME = "store/.lora-atlas"
# Any of these identifies a home. Released homes, and those built only through Dagster, have no marker.
HOME_FILE_PATTERNS = (MARKER_NAME, "store/master.duckdb", "store/snapshot_[0-9]*.duckdb", "store/running_*.json")
SNAPSHOT_LINK_PATTERN = re.compile(r"store/snapshot_\w+\.duckdb")
INSTANCE_SIGNATURE = b"telemetry: {enabled: false}\nnux: {enabled: false}\n"
REPORT_SIGNATURE = b"<title>lora-atlas: build "


@dataclass(frozen=True)
class Home:
    """The paths inside a home. The catalogue's are in `catalog.publishing.Catalog`."""

    directory: Path

    @classmethod
    def resolve(cls, directory: str | os.PathLike[str] | None = None) -> Self:
        """Return the home at `directory`, or else at $LORA_ATLAS_HOME or ./atlas. It need not exist yet.

        Raises:
            InputError: If it is a file, or a directory with other files under the names that a home uses.
        """
        path = Path(os.path.abspath(os.path.expanduser(directory or os.environ.get(HOME_VARIABLE) or DEFAULT_HOME)))
        validate_path_encoding(str(path))
        if path.is_file():
            raise InputError(
                f"The home {path} is a file; expected a directory. Name the directory of atlas.toml, or a new one."
            )
        _validate_directory(path)
        return cls(path)

    def create(self) -> None:
        """Create the directory if necessary, and mark it as a home. Call this before writing anything else in it."""
        marker_path = self.directory / MARKER_NAME
        if not marker_path.exists():
            _validate_directory(self.directory)
            marker_path.parent.mkdir(parents=True, exist_ok=True)
            marker_path.touch()

    @property
    def settings_path(self) -> Path:
        return self.directory / "atlas.toml"

    @property
    def report_path(self) -> Path:
        return self.directory / "report.html"

    @property
    def artifact_directory(self) -> Path:
        return self.directory / "artifacts"

    @property
    def cache_directory(self) -> Path:
        return self.directory / "cache"

    @property
    def figure_cache_directory(self) -> Path:
        return self.cache_directory / "figures"

    @property
    def dagster_directory(self) -> Path:
        return self.directory / "dagster"


def _validate_directory(directory: Path) -> None:
    # The names are listed first: another process that is creating this home writes its marker before them.
    paths = [directory / name for name in RESERVED_NAMES if _has_content(directory / name)]
    if not paths or _is_home(directory):
        return
    if foreign_names := [path.name for path in paths if not _is_own_file(path)]:
        raise InputError(
            f"{directory} is not a lora-atlas home, and a build would overwrite its {', '.join(foreign_names)}. "
            f"Nothing was changed. Name a new directory, such as {directory / DEFAULT_HOME}, or move those away."
        )


def _has_content(path: Path) -> bool:
    if path.is_dir():
        # A Dagster run takes its lock before it writes its journal.
        return path.suffix != "" or any(child.name != "run.lock" for child in path.iterdir())
    return os.path.lexists(path)


def _is_home(directory: Path) -> bool:
    link_path = directory / "catalog.duckdb"
    return (
        any(any(directory.glob(pattern)) for pattern in HOME_FILE_PATTERNS)
        or (link_path.is_symlink() and SNAPSHOT_LINK_PATTERN.fullmatch(os.readlink(link_path)) is not None)
        or _has_signature(directory / "dagster" / "dagster.yaml", INSTANCE_SIGNATURE)
    )


def _is_own_file(path: Path) -> bool:
    """A copy of a report or of a catalogue may be all that is left of a home."""
    if path.name == "catalog.duckdb":
        from catalog.publishing import is_catalog_file

        return is_catalog_file(path)
    return _has_signature(path, REPORT_SIGNATURE)


def _has_signature(path: Path, signature: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return signature in stream.read(4096)
