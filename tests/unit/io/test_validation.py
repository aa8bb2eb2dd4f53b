import numpy as np
import pytest

from assets_pkg.io.adapter import Adapter
from assets_pkg.io.discovery import discover_adapters
from assets_pkg.io.headers import read_adapter_header
from assets_pkg.io.validation import HEADER_CHECKS, NORM_CHECKS, check_headers, check_norms
from tests.helpers.cli import run_cli


def test_valid_zoo_passes_every_header_check(zoo):
    paths = [str(path.relative_to(zoo.directory)) for path in zoo.directory.glob("*/*")]
    candidates = discover_adapters(paths, "zoo")
    headers = [read_adapter_header(str(zoo.directory), candidate) for candidate in candidates]
    adapters = [
        Adapter(candidate.name, str(zoo.directory), candidate.weights_files, header.layout)
        for candidate, header in zip(candidates, headers, strict=True)
    ]
    checks = check_headers(adapters, headers)
    assert [(check.name, check.passed) for check in checks] == [(name, True) for name in HEADER_CHECKS]
    assert checks[0].message == "All 12 adapters share one initialization of lora_A."


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("norms", [[1, np.nan, np.nan], [1, np.inf, np.inf], [np.nan, np.nan, np.inf]])
def test_norm_checks_skip_non_finite_values(norms):
    checks = check_norms(["a", "b", "c"], np.array(norms))
    assert [(check.name, check.passed) for check in checks] == [(name, True) for name in NORM_CHECKS]


def test_valid_zoo_prints_no_warning(zoo, tmp_path):
    assert run_cli("gram", zoo.directory, "-o", tmp_path / "gram.npz").stderr == ""
