"""Write the demo's synthetic zoo into a home."""

from pathlib import Path

from assets_pkg.config import load_settings, save_settings
from assets_pkg.errors import InputError
from assets_pkg.home import Home
from assets_pkg.io.synthetic import write_demo_zoo
from assets_pkg.operations.build import hold_settings_lock
from catalog.publishing import Catalog


def prepare_demo(home: Home) -> tuple[Path, Path]:
    """Write the zoo unless the home has it, and return the paths of its adapters and its labels."""
    demo_directory = home.directory / "demo"
    source = demo_directory / "adapters"
    labels_path = demo_directory / "labels.csv"
    _validate_demo_home(home, source)
    with hold_settings_lock(home):
        _validate_demo_home(home, source)  # a build may have ended during the wait
        if not labels_path.exists():
            # Saved first, so that the home is recognized as the demo's if this process is killed.
            save_settings(home.settings_path, {"source": str(source), "labels": str(labels_path)})
            write_demo_zoo(demo_directory)
    return source, labels_path


def _validate_demo_home(home: Home, source: Path) -> None:
    saved_source = load_settings(home.settings_path).source
    is_in_use = saved_source or source.parent.exists() or Catalog(home.directory).exists()
    if is_in_use and saved_source != str(source):
        raise InputError(f"{home.directory} holds another zoo. Give the demo its own home, as with --home demo-atlas.")
