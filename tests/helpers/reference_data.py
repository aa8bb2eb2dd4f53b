"""A pytest plugin: the `data` fixture, and a count of the tests that need it and skipped.

Where the reference data is present, such a skip fails the run.
"""

import os
from pathlib import Path

import pytest

ENVIRONMENT_VARIABLE = "LORA_ATLAS_TEST_DATA"
DATA_DIRECTORY = Path(os.environ.get(ENVIRONMENT_VARIABLE) or Path(__file__).parents[3] / "shared" / "data").absolute()
MARKER = "reference_data"


@pytest.fixture(scope="session")
def data():
    if not DATA_DIRECTORY.is_dir():
        pytest.skip(f"the reference data is absent; set {ENVIRONMENT_VARIABLE} to its directory")
    return DATA_DIRECTORY


def pytest_configure(config):
    if os.environ.get(ENVIRONMENT_VARIABLE) and not DATA_DIRECTORY.is_dir():
        raise pytest.UsageError(f"{ENVIRONMENT_VARIABLE}={DATA_DIRECTORY} is not a directory. Correct or unset it.")
    config.addinivalue_line("markers", f"{MARKER}: set automatically on each test that depends on the `data` fixture")
    config.pluginmanager.register(SkipCounter())


def pytest_itemcollected(item):
    if "data" in item.fixturenames:
        item.add_marker(MARKER)


class SkipCounter:
    """Counts from reports, since the pytest-xdist controller collects no items."""

    def __init__(self):
        self.test_ids = set()
        self.skipped_ids = set()

    def pytest_runtest_logreport(self, report):
        if MARKER in report.keywords:
            self.test_ids.add(report.nodeid)
            if report.skipped:
                self.skipped_ids.add(report.nodeid)

    def pytest_collectreport(self, report):
        # The fixtures of a skipped module are unknown, so it counts as one test that needs the data.
        if report.skipped:
            self.test_ids.add(report.nodeid)
            self.skipped_ids.add(report.nodeid)

    def pytest_sessionfinish(self, session):
        if DATA_DIRECTORY.is_dir() and self.skipped_ids and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        is_present = DATA_DIRECTORY.is_dir()
        terminalreporter.write_line(
            f"Reference data {'present' if is_present else 'absent'}: "
            f"{len(self.skipped_ids)} of the {len(self.test_ids)} tests that need it skipped."
        )
        if is_present:
            for test_id in sorted(self.skipped_ids):
                terminalreporter.write_line(f"ERROR {test_id} skipped although the reference data is present", red=True)
