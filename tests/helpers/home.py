"""Use a home as a user does: through the commands, and through SQL on the published file."""

import shutil
import subprocess

import duckdb
import numpy as np

from assets_pkg.config import save_settings
from tests.helpers.cli import run_cli
from tests.helpers.paths import PROGRAM


class HomeClient:
    def __init__(self, directory):
        self.directory = directory

    def run(self, *arguments, expect_failure=False):
        return run_cli(*arguments, "--home", self.directory, expect_failure=expect_failure)

    def start_process(self, *arguments, **popen_options):
        popen_options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True} | popen_options
        return subprocess.Popen([PROGRAM, *map(str, arguments), "--home", str(self.directory)], **popen_options)

    def build_zoo(self, zoo):
        return self.run("build", zoo.directory, "--labels", zoo.labels_path)

    def save_settings(self, **settings):
        save_settings(self.directory / "atlas.toml", settings)

    def copy_to(self, directory):
        return HomeClient(shutil.copytree(self.directory, directory, symlinks=True))

    def fetch_rows(self, query, *parameters):
        with duckdb.connect(self.directory / "catalog.duckdb", read_only=True) as connection:
            return connection.execute(query, parameters).fetchall()

    def fetch_column(self, query, *parameters):
        return [row[0] for row in self.fetch_rows(query, *parameters)]

    def fetch_value(self, query, *parameters):
        [value] = self.fetch_column(query, *parameters)
        return value

    def fetch_metric(self, name, asset="%"):
        return self.fetch_value("SELECT value FROM metrics WHERE name = ? AND asset LIKE ?", name, asset)

    def fetch_gram(self, column="inner_product"):
        values = self.fetch_column(f"SELECT {column} FROM gram ORDER BY adapter_a, adapter_b")
        return np.array(values, float).reshape(round(len(values) ** 0.5), -1)

    def fetch_pattern(self, solution):
        query = """
            SELECT list(loading ORDER BY factor) FROM loadings WHERE solution = ? AND rotation = 'oblimin'
            GROUP BY adapter ORDER BY adapter
        """
        return np.array(self.fetch_column(query, solution))

    def fetch_recomputed_assets(self):
        return set(self.fetch_column("SELECT asset FROM assets WHERE NOT reused"))

    def fetch_failed_checks(self):
        return dict(self.fetch_rows("SELECT name, message FROM checks WHERE NOT passed"))
