"""Load the roots of a build's `activation` metric, without running the base model."""

from assets_pkg.compute.input_roots import InputRoots
from assets_pkg.compute.stored_roots import ASSET_NAME, load_stored_roots
from assets_pkg.home import Home
from assets_pkg.report.build_summary import BuildSummary
from catalog.rows.builds import AssetRow


def load_build_roots(home: Home, summary: BuildSummary) -> InputRoots | None:
    """Return the argument for `Zoo.attach_input_roots`, which is None unless the build's metric is `activation`.

    Raises:
        InputError: If the roots are no longer stored.
    """
    if summary.metric != "activation":
        return None
    reader = summary.build.find_upstream_reader(ASSET_NAME) or summary.build
    rows = reader.read_rows(AssetRow, asset=ASSET_NAME)
    return load_stored_roots(home.artifact_directory, rows[0].version if rows else "unknown")
