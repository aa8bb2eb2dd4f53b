"""The Dagster UI, in Chromium."""

import os
import re
import sys
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.helpers.dagster_runs import get_latest_versions, open_home_instance
from tests.helpers.paths import PROGRAM, REPOSITORY_ROOT
from tests.helpers.signals import restore_sigint
from tests.helpers.waiting import wait_until
from tests.helpers.zoos import assert_gram_matches_dense
from tests.interop.servers import MARKUP_NAME, open_page, run_server


class UiClient:
    def __init__(self, home, url, page):
        self.home = home
        self.url = url
        self.page = page

    def open(self, path):
        self.page.goto(f"{self.url}{path}")

    def expect_text(self, text, **options):
        expect(self.page.get_by_text(text, **options).first).to_be_visible()

    def list_runs(self):
        """Return the runs, oldest first."""
        self.page.wait_for_timeout(200)  # the page's requests go out only while Playwright waits
        with open_home_instance(self.home) as instance:
            return instance.get_runs(ascending=True)

    def wait_for_run(self, run_count):
        """Wait until the home has `run_count` runs and the last has finished, and return it."""
        wait_until(lambda: len(runs := self.list_runs()) == run_count and runs[-1].is_finished)
        return self.list_runs()[-1]

    def launch_from_launchpad(self, replacements):
        self.open("/asset-groups")
        self.page.get_by_role("button", name="Materialize all").click(modifiers=["Shift"])
        editor = self.page.locator(".CodeMirror.cm-s-config-editor")
        expect(editor).to_contain_text("reference_n")
        config = editor.evaluate("element => element.CodeMirror.getValue()")
        for old_text, new_text in replacements.items():
            assert old_text in config
            config = config.replace(old_text, new_text)
        editor.evaluate("(element, config) => element.CodeMirror.setValue(config)", config)
        self.page.wait_for_timeout(2000)  # the editor saves its text after a delay
        self.page.get_by_role("dialog").get_by_role("button", name="Materialize").click()


def get_latest_skip_reason(home):
    with open_home_instance(home) as instance:
        [state] = (state for state in instance.all_instigator_state() if state.name == "on_change")
        return instance.get_ticks(state.instigator_origin_id, state.selector_id, limit=1)[0].skip_reason or ""


@pytest.fixture
def open_ui(home):
    """Return a function that starts the UI and a browser, which run until the test ends."""

    def start_ui():
        url = stack.enter_context(run_server([PROGRAM, "ui", "--home", home.directory]))
        page = stack.enter_context(open_page(url))
        stack.callback(lambda: page.screenshot(path=home.directory.parent / "last_page.png"))  # for a failure
        return UiClient(home, url, page)

    with ExitStack() as stack:
        yield start_ui


def test_failed_run_is_reexecuted_and_assets_show_their_results(home, zoo, open_ui):
    (zoo.directory / "a00").rename(zoo.directory / MARKUP_NAME)
    valid_labels = zoo.labels_path.read_text()
    zoo.labels_path.write_text("adapter,factor\nnobody,X")
    home.save_settings(source=str(zoo.directory), labels=str(zoo.labels_path), settle_seconds=9999)
    ui = open_ui()
    assert "--port" in home.run("ui", "--port", ui.url.rpartition(":")[2], expect_failure=True).stderr

    ui.open("/asset-groups")
    ui.page.get_by_role("button", name="Materialize all").click()
    ui.open(f"/runs/{ui.wait_for_run(1).run_id}")
    ui.expect_text("Errored (1)")
    ui.expect_text("Succeeded (18)")  # all that does not read the labels
    ui.open("/assets/fa_centred_hypothesis?view=checks")
    ui.expect_text("no_heywood_case")
    expect(ui.page.get_by_text(re.compile("failed", re.IGNORECASE))).to_have_count(0)

    zoo.labels_path.write_text(valid_labels)
    ui.open(f"/runs/{ui.list_runs()[0].run_id}")
    ui.page.get_by_role("button", name="Re-execute all").locator("xpath=following::button[1]").click()
    ui.page.get_by_text("From failure", exact=True).click()
    ui.open(f"/runs/{ui.wait_for_run(2).run_id}")
    ui.expect_text("Success", exact=True)
    ui.expect_text("Succeeded (15)")
    assert home.fetch_column("SELECT status FROM builds ORDER BY build_id") == ["failed", "success"]
    assert_gram_matches_dense(home.fetch_gram(), zoo.directory)

    ui.open("/assets/adapters")
    ui.expect_text(MARKUP_NAME)
    assert ui.page.locator("img[src=x]").count() == 0
    for asset in ("cosines", "parallel_centred", "fa_centred_hypothesis", "pca"):
        ui.open(f"/assets/{asset}")
        ui.open(ui.page.locator("tr", has_text="figures").get_by_role("link").first.get_attribute("href"))
        ui.page.get_by_text("[Show Markdown]").first.click()
        expect(ui.page.locator("img[src^='data:image/svg+xml;base64']")).to_be_visible()
    ui.open("/assets/pca")
    ui.page.get_by_text("Materialize", exact=True).click()
    ui.wait_for_run(3)
    assert home.fetch_value("SELECT status FROM builds WHERE build_id = 3") == "partial"

    zoo.write_adapter("a01", seed=1)
    ui.open("/assets/adapters")
    ui.expect_text("Unsynced (1)")
    home.save_settings(factros=3)
    ui.open("/locations/assets_pkg.definitions/sensors/on_change")
    ui.page.get_by_text("View", exact=True).first.click()
    ui.expect_text("Did you mean `factors`")
    assert ui.page.errors == []


def test_launchpad_run_is_kept_and_cancelled_run_is_not_relaunched(home, zoo, open_ui):
    home.save_settings(settle_seconds=0, reference_n=300)
    home.build_zoo(zoo)
    ui = open_ui()
    ui.launch_from_launchpad({"factors: 0": "factors: 1", "reference_n: 300": "reference_n: 200"})
    assert ui.wait_for_run(2).is_success
    assert (home.fetch_metric("k", "fa_centred_hypothesis"), home.fetch_metric("reference_n", "parallel_centred")) == (
        1,
        200,
    )

    # So many draws that the sensor's run is still in parallel analysis when it is terminated.
    home.save_settings(draws=20_000)
    run = wait_until(lambda: ui.list_runs()[2:])[0]
    ui.open(f"/runs/{run.run_id}")
    ui.expect_text(re.compile(r"Parallel analysis: \d+%"))
    ui.page.get_by_role("button", name="Terminate").click()
    ui.page.get_by_role("dialog").get_by_role("button", name=re.compile("^Terminate")).click()
    assert ui.wait_for_run(3).status.name == "CANCELED"
    assert home.fetch_rows("SELECT status, is_current FROM builds WHERE build_id = 3") == [("interrupted", False)]
    latest_versions = home.fetch_rows("SELECT asset, arg_max(version, build_id) FROM history.assets GROUP BY 1")
    assert get_latest_versions(home) == dict(latest_versions)
    wait_until(lambda: "was cancelled" in get_latest_skip_reason(home))
    assert len(ui.list_runs()) == 3


def test_dagster_dev_loads_workspace_yaml(home, zoo, tmp_path):
    home.save_settings(source=str(zoo.directory), settle_seconds=9999)
    (tmp_path / "dagster.yaml").write_text("telemetry: {enabled: false}\nnux: {enabled: false}")
    command = [sys.executable, "-m", "dagster", "dev", "-w", "workspace.yaml", "--log-level", "error"]
    environment = os.environ | {"LORA_ATLAS_HOME": str(home.directory), "DAGSTER_HOME": str(tmp_path)}
    server = run_server(command, cwd=REPOSITORY_ROOT, env=environment, preexec_fn=restore_sigint)
    with server as url, open_page(url) as page:
        page.goto(f"{url}/assets/fa_uncentred_retained")
        expect(page.get_by_text("Factors of the uncentred cosines")).to_be_visible()
