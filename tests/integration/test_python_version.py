"""The Python versions that the project declares agree with each other and with the code."""

import json
import subprocess
import sys
import tomllib

from ruff import find_ruff_bin

from tests.helpers.paths import REPOSITORY_ROOT

PYPROJECT = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text("utf-8"))
LIST_GRAM_IMPORTS = """
import json, sys
from assets_pkg.cli.main import app

app(sys.argv[1:], standalone_mode=False)
packages = ("assets_pkg", "catalog", "resources")
print(json.dumps([module.__file__ for name, module in sys.modules.items() if name.split(".")[0] in packages]))
"""


def allows_python_3_14_syntax(path):
    command = [find_ruff_bin(), "check", "--no-cache", "--stdin-filename", path]
    return subprocess.run(command, input=b'TEMPLATE = t""\n', capture_output=True, cwd=REPOSITORY_ROOT).returncode == 0


def test_requires_python_matches_python_version_file():
    major, minor = map(int, (REPOSITORY_ROOT / ".python-version").read_text().split("."))
    assert PYPROJECT["project"]["requires-python"] == f">={major}.{minor},<{major}.{minor + 1}"
    assert f"--python {major}.{minor} " in (REPOSITORY_ROOT / "README.md").read_text("utf-8")


def test_ruff_targets_python_3_12_for_every_module_that_gram_imports(zoo, tmp_path):
    arguments = ["gram", zoo.directory, "-o", tmp_path / "gram.npz"]
    output = subprocess.check_output(
        [sys.executable, "-c", LIST_GRAM_IMPORTS, *arguments], cwd=REPOSITORY_ROOT, text=True
    )
    imported_paths = json.loads(output.splitlines()[-1])
    assert imported_paths
    assert [path for path in imported_paths if allows_python_3_14_syntax(path)] == []
    assert allows_python_3_14_syntax(REPOSITORY_ROOT / "catalog/publishing.py")
