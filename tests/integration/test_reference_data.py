"""The plugin in tests/helpers/reference_data.py, in pytest subprocesses."""

import pytest

from tests.helpers.paths import REPOSITORY_ROOT

PLUGIN_SOURCE = (REPOSITORY_ROOT / "tests/helpers/reference_data.py").read_text()
TEST_DIRECTORY = "checkout/tests/helpers"
TEST_SOURCE = """
import pytest

@pytest.fixture
def study(data): ...

def test_direct(data): ...

def test_indirect(study): ...

def test_unrelated():
    pytest.skip("no GPU")
"""


@pytest.fixture
def run_pytest(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # saves their import time
    # Nested, so that the plugin's default data directory is inside the temporary directory, and absent.
    pytester.makepyfile(**{f"{TEST_DIRECTORY}/conftest": PLUGIN_SOURCE, f"{TEST_DIRECTORY}/test_example": TEST_SOURCE})

    def run_with_data_directory(data_directory, *options):
        monkeypatch.setenv("LORA_ATLAS_TEST_DATA", str(data_directory))
        return pytester.runpytest_subprocess(TEST_DIRECTORY, *options)

    return run_with_data_directory


def test_absent_data_skips_and_passes(run_pytest):
    result = run_pytest("")
    assert result.ret == pytest.ExitCode.OK
    assert "Reference data absent: 2 of the 2 tests that need it skipped." in result.outlines


def test_unrelated_skip_is_not_counted(run_pytest, tmp_path):
    result = run_pytest(tmp_path)
    assert result.ret == pytest.ExitCode.OK
    assert "Reference data present: 0 of the 2 tests that need it skipped." in result.outlines


@pytest.mark.parametrize(
    "skipping_source",
    [
        "@pytest.mark.skipif(True, reason='no GPU')\ndef test_skipped(data): ...",
        "def test_skipped(data): pytest.skip('missing file')",
        "pytest.importorskip('missing_module')",
    ],
    ids=["marker", "call", "module"],
)
def test_skip_with_data_present_fails_the_run(skipping_source, run_pytest, pytester, tmp_path):
    pytester.makepyfile(**{f"{TEST_DIRECTORY}/test_skipping": f"import pytest\n{skipping_source}"})
    result = run_pytest(tmp_path, "-p", "xdist.plugin", "-n", "1")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    assert "Reference data present: 1 of the 3 tests that need it skipped." in result.outlines
    result.stdout.fnmatch_lines(["ERROR *test_skipping.py* skipped although*"])


def test_missing_configured_directory_is_a_usage_error(run_pytest, tmp_path):
    result = run_pytest(tmp_path / "missing")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "is not a directory" in result.stderr.str()
