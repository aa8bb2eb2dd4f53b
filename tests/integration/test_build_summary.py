"""What a build says about its source: where it is, which files were ignored, and which checks did not run."""

import numpy as np

from tests.helpers.zoos import WEIGHTS_FILE, compute_dense_gram


def test_ignored_files_and_relative_source_are_reported(built_home, zoo, monkeypatch):
    zoo.write_adapter("a00/ref")
    monkeypatch.chdir(zoo.directory.parent)
    stdout = built_home.run("build", "zoo").stdout
    assert f"Source: {zoo.directory}\n" in stdout
    assert "Ignored 1 weights file: a00/ref" in stdout
    assert built_home.fetch_column("SELECT path FROM ignored_files") == [f"a00/ref/{WEIGHTS_FILE}"]
    assert 'source = "../zoo"' in (built_home.directory / "atlas.toml").read_text()
    assert str(zoo.directory) not in (built_home.directory / "report.html").read_text("utf-8")


def test_checks_that_need_weights_are_reported_as_not_run(built_home, zoo, tmp_path):
    np.savez(tmp_path / "gram.npz", G=compute_dense_gram(zoo.directory), names=[f"a{index:02}" for index in range(12)])
    stdout = built_home.run("build", tmp_path / "gram.npz").stdout
    assert "Every check passed" not in stdout
    skipped_checks = built_home.fetch_column("SELECT asset || '.' || name FROM checks WHERE passed IS NULL")
    assert {"adapters.shared_initialisation", "sketch_pca.sketches_agree"} <= set(skipped_checks)
    assert "factor_names.names_found" not in skipped_checks
    assert built_home.fetch_value("SELECT bool_and(passed) FROM checks")
    report = (built_home.directory / "report.html").read_text("utf-8")
    assert [name for name in skipped_checks if name not in stdout or name not in report] == []
