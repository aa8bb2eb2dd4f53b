"""Digests of every asset's result on a fixed zoo. `python -m tests.helpers.golden_results` regenerates the record.

A home reuses a stored result for as long as its `code_version` is unchanged, so a computation that changes without a
new `code_version` leaves stale results in existing homes. After a change to the zoo, the settings or the digest format
in this module, delete the JSON file before regenerating it.
"""

import hashlib
import json
import re
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from assets_pkg.assets.value_types import VALUE_TYPES
from assets_pkg.definitions import ASSET_NAMES
from assets_pkg.home import Home
from catalog.artifacts import ArtifactStore
from tests.helpers.home import HomeClient
from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.zoos import write_adapter

GOLDEN_PATH = REPOSITORY_ROOT / "tests/integration/golden_results.json"
REGENERATE_COMMAND = "python -m tests.helpers.golden_results"
# `input_roots` needs torch and a model, so tests/interop checks its result.
GOLDEN_ASSETS = [asset for asset in ASSET_NAMES if asset != "input_roots"]

ADAPTER_COUNT = 18
PLANTED_LOADINGS = {"X": 0.8, "Y": 0.7, "Z": 0.55}
MODULE_SHAPES = {
    f"model.layers.{layer}.{kind}": shape for layer in range(6) for kind, shape in (("q", (12, 10)), ("up", (12, 20)))
}
RANK = 4
# Each is explicit, since a new default changes data versions and so needs no new code_version. The retained k is 3.
SETTINGS = {
    "tolerance": 0.0,
    "factors": 2,
    "reference_n": 1528,
    "draws": 100,
    "kaiser": True,
    "resamples": 40,
    "seed": 0,
    "not_targets": ["Lexicon"],
    "factor_names": {"centred_k3/1": "First"},
}

PROJECTION_COUNT = 3
ABSOLUTE_TOLERANCE = 1e-7
DEFAULT_RELATIVE_TOLERANCE = 1e-4
# Their refits stop at a loose tolerance, which amplifies rounding error.
RELATIVE_TOLERANCES = {"intervals": 5e-3, "influence": 5e-3}
NUMBER_PATTERN = re.compile(r"[-+]?\d+([.,]\d+)*(e[-+]?\d+)?")


@dataclass(frozen=True)
class AssetSnapshot:
    """What one asset produced.

    Attributes:
        upstream_assets: Its direct and indirect inputs.
        digest: JSON values by field name. A list is the result of `compute_array_digest`.
    """

    code_version: str
    upstream_assets: frozenset[str]
    digest: dict


def write_golden_zoo(directory):
    """Write `adapters/` and `labels.csv`. No BLAS routine is used, so the content hashes are the same everywhere."""
    rng = np.random.RandomState(0)  # unlike a Generator's, its stream is the same in every NumPy release
    factors = list(PLANTED_LOADINGS)
    initializations = {module: rng.standard_normal((RANK, d_in)) for module, (d_in, _) in MODULE_SHAPES.items()}
    # One lora_B for each factor, and one that every adapter shares.
    common_parts = {
        module: rng.standard_normal((len(factors) + 1, d_out, RANK)) for module, (_, d_out) in MODULE_SHAPES.items()
    }
    label_lines = ["adapter,factor,keying"]
    for index in range(ADAPTER_COUNT):
        factor_index = index % len(factors)
        factor = factors[factor_index]
        keying = (1, -1)[index // len(factors) % 2]
        loading = keying * PLANTED_LOADINGS[factor] * rng.uniform(0.8, 1.2)
        module_factors = {}
        for module, parts in common_parts.items():
            lora_a = initializations[module] + 0.01 * rng.standard_normal(initializations[module].shape)
            lora_b = loading * parts[factor_index] + 0.15 * parts[-1] + 0.6 * rng.standard_normal(parts[-1].shape)
            module_factors[module] = (lora_a, lora_b)
        write_adapter(directory / f"adapters/a{index:02}", module_factors)
        if index == 0:
            for step in (1, 2):
                earlier_factors = {module: (a, step / 3 * b + 0.2) for module, (a, b) in module_factors.items()}
                write_adapter(directory / f"adapters/a00/checkpoint-{step}", earlier_factors)
        label_lines.append(f"a{index:02},{factor},{keying}")
    (directory / "labels.csv").write_text("\n".join(label_lines) + "\n")


def build_golden_home(client):
    """Write the zoo beside the home of a `HomeClient`, build it, and return the command's result."""
    zoo_directory = client.directory.parent / "zoo"
    write_golden_zoo(zoo_directory)
    client.save_settings(**SETTINGS)
    return client.run("build", zoo_directory / "adapters", "--labels", zoo_directory / "labels.csv")


def find_artifact(home_directory, asset):
    return ArtifactStore(Home(home_directory).artifact_directory, VALUE_TYPES).find_latest_artifact(asset)


def read_snapshots(home_directory):
    """Return the `AssetSnapshot` of each asset, by name."""
    snapshots = {}
    for asset in GOLDEN_ASSETS:
        artifact = find_artifact(home_directory, asset)
        manifest = artifact.manifest
        assert not manifest.absent_reason, f"`{asset}` is absent on the golden zoo: {manifest.absent_reason}"
        digest = compute_artifact_digest(artifact)
        if asset == "catalog":
            digest["inputs"] = ", ".join(sorted(manifest.inputs))
        if asset == "report":
            page = Home(home_directory).report_path.read_text("utf-8")
            digest["headings"] = " | ".join(re.findall(r"<h[1-3][^>]*>(.*?)</h[1-3]>", page))
        assert digest, f"`{asset}` has no metric, check, table or value to record"
        snapshots[asset] = AssetSnapshot(manifest.code_version, frozenset(manifest.ancestors), digest)
    return snapshots


def compute_artifact_digest(artifact):
    digest = {f"metrics.{name}": _round_scalar(value) for name, value in artifact.manifest.metrics.items()}
    for check in artifact.manifest.checks:
        outcome = "passed" if check.passed else "failed"
        digest[f"checks.{check.name}"] = f"{outcome}: {NUMBER_PATTERN.sub('#', check.message)}"
    tables = artifact.load_tables()
    for name, frame in tables.items():
        digest |= compute_table_digest(name, frame)
    if artifact.value_type and not tables:
        digest |= _compute_value_digest("value", asdict(artifact.load_value()))
    return digest


def compute_table_digest(name, frame):
    """Return the row count, projections of each float column, and a hash of each text, integer or boolean column."""
    digest = {f"{name}.row_count": len(frame)}
    for column_name, column in frame.items():
        field = f"{name}.{column_name}"
        if column.dtype.kind == "f":
            digest[field] = compute_array_digest(column.fillna(0).to_numpy())
            if column.hasnans:
                digest[f"{field}.nulls"] = _hash_values(column.isna())
        else:
            digest[field] = _hash_values(column.astype(object).where(column.notna(), None))
    return digest


def compute_array_digest(array):
    """Return the root mean square, then seeded random projections, whose change is about the RMS change of `array`."""
    values = np.ravel(array).astype(np.float64)
    weights = np.random.RandomState(0).standard_normal((PROJECTION_COUNT, len(values)))
    statistics = np.array([np.linalg.norm(values), *(weights @ values)]) / len(values) ** 0.5
    return [_round_scalar(statistic) for statistic in statistics.tolist()]


def list_differences(asset, actual_digest, expected_digest):
    """Return a line for each field that is missing from one digest, or differs by more than rounding error."""
    relative_tolerance = RELATIVE_TOLERANCES.get(asset, DEFAULT_RELATIVE_TOLERANCE)
    differences = []
    for field in actual_digest | expected_digest:
        actual = actual_digest.get(field, "<no such field>")
        expected = expected_digest.get(field, "<no such field>")
        if not _is_close(actual, expected, relative_tolerance):
            differences.append(f"  {field}: {actual!r}, expected {expected!r}")
    return differences


def find_mismatch(asset, snapshots, golden):
    """Return how the asset's snapshot disagrees with its entry in `golden` and the remedy, or None."""
    if message := find_unversioned_change(asset, snapshots, golden):
        return message
    if asset not in golden:
        reason = "it has no entry"
    elif _is_code_version_changed(asset, snapshots, golden):
        reason = f"its code_version is {snapshots[asset].code_version!r}, not {golden[asset]['code_version']!r}"
    elif list_differences(asset, snapshots[asset].digest, golden[asset]["digest"]):
        reason = "its result changed with the code_version of an upstream asset"
    else:
        return None
    return f"{GOLDEN_PATH.name} is outdated for `{asset}`: {reason}. To regenerate it, run `{REGENERATE_COMMAND}`."


def find_unversioned_change(asset, snapshots, golden):
    """Return a message if the result changed although no code_version that its data version includes did."""
    snapshot = snapshots[asset]
    if any(_is_code_version_changed(name, snapshots, golden) for name in {asset, *snapshot.upstream_assets}):
        return None
    differences = list_differences(asset, snapshot.digest, golden[asset]["digest"])
    if not differences:
        return None
    heading = (
        f"The result of `{asset}` changed under code_version={snapshot.code_version!r}, so existing homes would keep "
        "the old one. If the change is intended, raise its code_version, or that of the upstream asset that caused it, "
        f"and run `{REGENERATE_COMMAND}`."
    )
    return "\n".join([heading, *differences])


def read_golden_results(path=GOLDEN_PATH):
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def update_golden_results(snapshots, path=GOLDEN_PATH):
    """Rewrite the record. Raise ValueError, and write nothing, if a result changed without a new code_version."""
    golden = read_golden_results(path)
    if messages := [message for asset in snapshots if (message := find_unversioned_change(asset, snapshots, golden))]:
        raise ValueError("\n".join([*messages, f"{path.name} was not changed."]))
    entries = {}
    for asset, snapshot in snapshots.items():
        digest = snapshot.digest
        # Keeping an equivalent digest keeps this machine's rounding out of the diff.
        if asset in golden and not list_differences(asset, digest, golden[asset]["digest"]):
            digest = golden[asset]["digest"]
        entries[asset] = {"code_version": snapshot.code_version, "digest": digest}
    text = json.dumps(entries, indent=1, ensure_ascii=False)
    text = re.sub(r"\[\n[^]]*\]", lambda match: json.dumps(json.loads(match[0])), text)  # one line per list
    path.write_text(text + "\n", "utf-8")


def _is_code_version_changed(asset, snapshots, golden):
    return asset not in golden or golden[asset]["code_version"] != snapshots[asset].code_version


def _is_close(actual, expected, relative_tolerance):
    if type(actual) is not type(expected) or not isinstance(expected, float | list):
        return actual == expected
    magnitude = expected[0] if isinstance(expected, list) else abs(expected)
    return np.allclose(actual, expected, rtol=0, atol=relative_tolerance * magnitude + ABSOLUTE_TOLERANCE)


def _compute_value_digest(field, value):
    if isinstance(value, dict):
        digest = {}
        for name, item in value.items():
            digest |= _compute_value_digest(f"{field}.{name}", item)
        return digest
    if isinstance(value, np.ndarray):
        return {f"{field}.shape": str(value.shape), field: compute_array_digest(value)}
    return {field: _hash_values(value) if isinstance(value, list | tuple) else _round_scalar(value)}


def _round_scalar(value):
    if not isinstance(value, float):
        return value
    return float(f"{value:.7g}") if np.isfinite(value) else str(value)


def _hash_values(values):
    return hashlib.sha256("\n".join(map(str, values)).encode()).hexdigest()[:12]


def main():
    with tempfile.TemporaryDirectory() as directory:
        client = HomeClient(Path(directory) / "home")
        build_golden_home(client)
        snapshots = read_snapshots(client.directory)
    try:
        update_golden_results(snapshots)
    except ValueError as error:
        sys.exit(str(error))
    print(f"Wrote {GOLDEN_PATH}.")


if __name__ == "__main__":
    main()
