"""The manual's commands, queries and settings run as written."""

import json
import re
import shlex

import pytest

from assets_pkg.assets.outputs import ALL_ASSETS
from assets_pkg.config import Settings, load_settings
from assets_pkg.definitions import ASSET_NAMES
from tests.helpers.cli import run_cli
from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.zoos import PlantedZoo, write_planted_zoo

pytestmark = pytest.mark.slow

PAGES = {path.name: path for path in (REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md")))}
# These need a server, and have tests of their own.
SERVER_COMMANDS = ("lora-atlas ui", "lora-atlas build modal://")

# The other pages' commands need the first page's build, and `report --build 1` must precede `prune`.
FIRST_PAGES = ("your-zoo.md", "report.md", "export.md", "compare.md")


def list_code_blocks(language, *page_names):
    texts = (PAGES[name].read_text() for name in page_names or PAGES)
    return [block for text in texts for block in re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)]


def test_commands_run(tmp_path, monkeypatch, blank_figures):
    monkeypatch.chdir(tmp_path)
    write_planted_zoo(tmp_path / "adapters").labels_path.rename("labels.csv")
    write_planted_zoo(tmp_path / "replicate", initialization=1)
    PlantedZoo(tmp_path).write_adapter("new-adapter")
    blocks = list_code_blocks("sh", *dict.fromkeys([*FIRST_PAGES, *PAGES]))
    commands = [line for block in blocks for line in block.splitlines() if line.startswith("lora-atlas")]
    assert len(commands) > 15
    for command in commands:
        assert command.startswith(SERVER_COMMANDS) or run_cli(*shlex.split(command, comments=True)[1:]).stdout


@pytest.mark.parametrize("query", list_code_blocks("sql"))
def test_query_returns_rows(query, demo_home):
    assert len(demo_home.run("sql", query, "--format", "csv").stdout.splitlines()) > 1


def test_lineage_views_are_exact(demo_home):
    expected_paths = [
        f"{name}/adapter_{suffix}"
        for name in demo_home.fetch_column("SELECT adapter FROM adapters")
        for suffix in ("config.json", "model.safetensors")
    ]
    paths = demo_home.fetch_column("SELECT path FROM provenance WHERE solution = 'centred_k5'")
    assert sorted(paths) == sorted(expected_paths)
    settings = json.loads(
        demo_home.fetch_value("SELECT DISTINCT settings FROM provenance WHERE solution = 'centred_k5'")
    )
    assert settings["gram"] == {"tolerance": 0, "modules": [], "exclude_modules": []}
    downstream_assets = demo_home.fetch_column("SELECT asset FROM downstream WHERE adapter = 'warm'")
    # The version of `input_roots` does not depend on the adapters' weights.
    assert set(downstream_assets) == set(ASSET_NAMES) - {"adapters", "input_roots"}


@pytest.mark.parametrize("text", list_code_blocks("toml"))
def test_settings_example_is_valid(text, tmp_path):
    (tmp_path / "atlas.toml").write_text(text)
    assert load_settings(tmp_path / "atlas.toml").model_fields_set


def test_every_setting_view_check_and_asset_is_listed(demo_home):
    names_by_page = {
        "settings.md": Settings.model_fields,
        "catalogue.md": demo_home.fetch_column("SHOW TABLES"),
        "your-zoo.md": [spec.name for asset in ALL_ASSETS for spec in asset.check_specs],
        "automation.md": ASSET_NAMES,
    }
    for page_name, names in names_by_page.items():
        text = PAGES[page_name].read_text()
        assert [name for name in names if f"`{name}`" not in text] == []


def test_links_resolve():
    targets = [
        path.parent / link for path in PAGES.values() for link in re.findall(r"\]\(([\w./-]+)[#)]", path.read_text())
    ]
    assert targets and [target for target in targets if not target.exists()] == []


def list_anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_anchors_resolve():
    links = [
        (path.parent / (page or path.name), anchor)
        for path in (*PAGES.values(), REPOSITORY_ROOT / "CHANGELOG.md")
        for page, anchor in re.findall(r"\]\(([\w./-]*)#([\w-]+)\)", path.read_text())
    ]
    assert links and [(target.name, anchor) for target, anchor in links if anchor not in list_anchors(target)] == []
