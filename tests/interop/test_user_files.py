"""Other processes beside a home: DuckDB clients, a user without write access, Ctrl-C and a second build."""

import os
import re
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import tomllib
from pathlib import Path

import duckdb
import pytest
from uv import find_uv_bin

from assets_pkg.home import Home
from assets_pkg.operations.build import hold_settings_lock, save_settings_with_rollback
from catalog.publishing import Catalog
from tests.helpers.released_catalog import ARCHIVE_PATH
from tests.helpers.signals import restore_sigint

CLIENT_SCRIPT = """
import os, sys, duckdb
connection = duckdb.connect("catalog.duckdb")
print(duckdb.__version__, flush=True)
for line in sys.stdin:
    if line == "kill\\n":
        os._exit(0)
    connection.execute(line)
    print(flush=True)
connection.close()
"""
# Root may write anywhere, so it becomes the user `nobody`, after the imports that this user may be unable to read.
UNPRIVILEGED_SCRIPT = """
import os, sys
from tests.helpers.cli import run_cli
from tests.helpers.figures import stub_figures

def run_commands(home, output):
    for arguments in (["sql", "FROM gram"], ["history"], ["diff", 1, 2], ["lineage", "pca"], ["report", "-o", output]):
        run_cli(*arguments, "--home", home)

home, output = sys.argv[1:]
with stub_figures():
    run_commands(home, output + "/first")
    if os.getuid() == 0:
        os.setuid(65534)
    assert not os.access(home + "/store", os.W_OK)
    run_commands(home, output + "/second")
"""
SLOW_QUERY = "SELECT sum(hash(range)) FROM range(1e12::BIGINT)"
SLOW_BUILD_SCRIPT = f"""
from assets_pkg.cli.main import main
from catalog.reading import BuildReader

read_metrics = BuildReader.read_metrics

def read_slowly(build):
    BuildReader.read_metrics = read_metrics  # for the report of the interrupted build
    build.connection.execute("SET threads = 1")  # only its calling thread makes DuckDB check for signals
    print(flush=True)
    build.connection.execute({SLOW_QUERY!r}).fetchall()

BuildReader.read_metrics = read_slowly
main()
"""
SLOW_SQL_SCRIPT = """
from assets_pkg.cli.main import main
from catalog import querying

querying.validate_read_only = lambda *arguments: print(flush=True)
main()
"""
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def publish_twice(catalog):
    for _ in range(2):
        with catalog.open_draft() as connection:
            connection.execute("INSERT INTO store.builds (build_id) SELECT count(*) + 1 FROM store.builds")


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize("writes_first", [False, True])
@pytest.mark.parametrize("version", ["1.4", "2."])
def test_table_of_open_client_is_kept(version, writes_first, is_killed, tmp_path, caplog):
    catalog = Catalog(tmp_path)
    publish_twice(catalog)
    python = [sys.executable]
    if version == "1.4":
        options = ["--no-project", "--isolated", "--no-build", "--python", sys.executable, "--with", "duckdb==1.4.*"]
        python = [find_uv_bin(), "run", *options, "python"]
    with subprocess.Popen([*python, "-c", CLIENT_SCRIPT], cwd=tmp_path, **PIPES) as client:
        assert client.stdout.readline().startswith(version)
        if not writes_first:
            publish_twice(catalog)
        print("CREATE TABLE notes AS SELECT 42", file=client.stdin, flush=True)
        assert client.stdout.readline() == "\n"
        if writes_first:
            publish_twice(catalog)
        client.communicate("kill\n" if is_killed else "")
    publish_twice(catalog)
    [kept_path] = re.findall(r"kept as (\S+)\. ", caplog.text)
    with duckdb.connect(kept_path, read_only=True) as connection:
        assert connection.execute("FROM notes").fetchall() == [(42,)]
    assert len(list(catalog.store_directory.glob("snapshot_*.duckdb"))) == 3
    assert not (tmp_path / "catalog.duckdb.wal").exists()


def test_read_only_released_home_is_readable():
    with tempfile.TemporaryDirectory() as name:  # other users cannot enter pytest's directories
        directory = Path(name)
        directory.chmod(0o777)
        with tarfile.open(ARCHIVE_PATH) as archive:
            archive.extractall(directory)
        home_directory = directory / "atlas"
        (home_directory / "catalog.duckdb").unlink()
        for path in (home_directory, *home_directory.rglob("*")):
            path.chmod(0o555 if path.is_dir() else 0o444)
        command = [sys.executable, "-c", UNPRIVILEGED_SCRIPT, home_directory, directory]
        subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
        assert (directory / "second/build_2/report.html").exists()
        assert not os.path.lexists(home_directory / "catalog.duckdb")


@pytest.mark.parametrize(
    ("script", "arguments"),
    [(SLOW_SQL_SCRIPT, ["sql", SLOW_QUERY]), (SLOW_BUILD_SCRIPT, ["build"])],
    ids=["sql", "build"],
)
def test_interrupted_statement_has_no_traceback(script, arguments, built_home):
    command = [sys.executable, "-c", script, *arguments, "--home", built_home.directory]
    # A background job inherits an ignored SIGINT.
    with subprocess.Popen(command, preexec_fn=restore_sigint, **PIPES) as process:
        try:
            assert process.stdout.readline() == "\n"
            time.sleep(0.5)
            process.send_signal(signal.SIGINT)
            stderr = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 130 and "Traceback" not in stderr, stderr
    expected_statuses = ["success", "interrupted"] if arguments == ["build"] else ["success"]
    assert built_home.fetch_column("SELECT status FROM builds ORDER BY build_id") == expected_statuses


def test_waiting_build_starts_from_the_settings_that_the_earlier_ones_leave(built_home):
    home = Home(built_home.directory)
    with hold_settings_lock(home):
        process = built_home.start_process("build", "--factors", 1)
        assert "Waiting for another build" in process.stderr.readline()
        with save_settings_with_rollback(home, {"reference_n": 300}, []):
            pass
        with pytest.raises(OSError, match="not saved"), save_settings_with_rollback(home, {"seed": 99}, []):
            raise OSError("failed")
    stderr = process.communicate()[1]
    assert process.returncode == 0, stderr
    saved_settings = tomllib.loads(home.settings_path.read_text())
    assert (saved_settings["factors"], saved_settings["reference_n"], saved_settings.get("seed")) == (1, 300, None)
    query = "SELECT settings->>'factors', settings->>'reference_n' FROM builds WHERE is_current"
    assert built_home.fetch_rows(query) == [("1", "300")]
