import os
import shutil

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

from tests.helpers.figures import stub_figures
from tests.helpers.home import HomeClient
from tests.helpers.zoos import write_planted_zoo

pytest_plugins = ["pytester", "tests.helpers.reference_data"]

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", deadline=None, max_examples=2000, suppress_health_check=list(HealthCheck))
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the trials at full length")


def pytest_configure(config):
    os.environ.pop("LORA_ATLAS_HOME", None)
    if config.getoption("--long"):
        settings.load_profile("long")


@pytest.fixture(scope="session")
def is_long_run(pytestconfig):
    return pytestconfig.getoption("--long")


@pytest.fixture
def home(tmp_path):
    """A home that does not exist yet."""
    return HomeClient(tmp_path / "home")


@pytest.fixture
def zoo(tmp_path):
    return write_planted_zoo(tmp_path / "zoo")


@pytest.fixture(scope="session")
def get_shared_home(tmp_path_factory, worker_id):
    """Return a function that builds a named home once for all xdist workers. Its summary is in `.summary`."""
    base_directory = tmp_path_factory.getbasetemp()
    shared_directory = (base_directory if worker_id == "master" else base_directory.parent) / "shared_homes"

    def get_home(name, run_build):
        client = HomeClient(shared_directory / name / "home")
        summary_path = shared_directory / name / "summary.txt"
        with FileLock(shared_directory / f"{name}.lock"):
            if not summary_path.exists():
                summary_path.write_text(run_build(client).stdout, "utf-8")
        client.summary = summary_path.read_text("utf-8")
        return client

    return get_home


@pytest.fixture(scope="session")
def demo_home(get_shared_home):
    """The demo, built once. Tests must not change it."""
    return get_shared_home("demo", lambda client: client.run("demo"))


@pytest.fixture(scope="session")
def study_home(data, get_shared_home):
    """A build of the study's Gram. Tests must not change it."""
    arguments = ["build", data / "study/gram.npz", "--labels", data / "study/traits.csv"]
    return get_shared_home("study", lambda client: client.run(*arguments))


@pytest.fixture(scope="session")
def planted_home(get_shared_home):
    """A build of the adapters that the fixture `zoo` writes. Tests must not change it."""

    def build_planted_zoo(client):
        return client.build_zoo(write_planted_zoo(client.directory.parent / "zoo"))

    return get_shared_home("planted", build_planted_zoo)


@pytest.fixture
def blank_figures():
    with stub_figures():
        yield


@pytest.fixture
def built_home(home, zoo, planted_home, blank_figures):
    """`home` as after `home.build_zoo(zoo)`, but copied. Its next build hashes the adapters again."""
    shutil.copytree(planted_home.directory, home.directory, symlinks=True)
    home.save_settings(source=str(zoo.directory), labels=str(zoo.labels_path))
    return home
