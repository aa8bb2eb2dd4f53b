from importlib.metadata import version

from tests.helpers.cli import run_cli
from tests.helpers.paths import REPOSITORY_ROOT


def test_version_option_matches_package_and_changelog():
    package_version = version("lora-atlas")
    assert run_cli("--version").stdout == f"lora-atlas {package_version}\n"
    assert f"\n## {package_version}\n" in (REPOSITORY_ROOT / "CHANGELOG.md").read_text("utf-8")
