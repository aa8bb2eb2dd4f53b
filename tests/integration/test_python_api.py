"""`import lora_atlas` as a researcher uses it, against dense float64, the study's figures and a built catalogue."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import lora_atlas
import numpy as np
import pandas as pd
import pytest

from assets_pkg.analysis.extraction import extract_principal_axes
from tests.helpers.zoos import (
    PlantedZoo,
    assert_gram_matches_dense,
    flatten_updates,
    read_dense_vectors,
    read_updates,
    write_mixed_zoo,
    write_planted_zoo,
)


@pytest.fixture(scope="module")
def shared_zoo(tmp_path_factory):
    """The adapters of `planted_home`. Tests must not change them."""
    return write_planted_zoo(tmp_path_factory.mktemp("api") / "zoo")


@pytest.fixture(scope="module")
def gram(shared_zoo):
    return lora_atlas.compute_gram(shared_zoo.directory)


@pytest.fixture(scope="module")
def cosines(gram):
    return lora_atlas.compute_cosines(gram, centred=True)


@pytest.fixture
def atlas_home(planted_home):
    return lora_atlas.open_home(planted_home.directory)


@pytest.fixture
def user_directory(tmp_path, monkeypatch):
    """The directory `~`. The working directory is an empty one beside it."""
    for name in ("user", "work"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "user"


def test_gram_matches_dense(tmp_path):
    zoo_directory = write_mixed_zoo(tmp_path / "zoo")
    gram = lora_atlas.compute_gram(str(zoo_directory))
    assert_gram_matches_dense(gram.matrix, zoo_directory)
    frame = gram.to_frame()
    assert list(frame.index) == list(frame.columns) == list(gram.names) == [f"a{index}" for index in range(7)]
    assert frame.loc["a1", "a2"] == gram.matrix[1, 2]


def test_pca_matches_dense_svd(gram, shared_zoo):
    vectors = read_dense_vectors(shared_zoo.directory)
    left_vectors, singular_values, _ = np.linalg.svd(vectors - vectors.mean(axis=0), full_matrices=False)
    eigenvalues = singular_values[:11] ** 2
    pca = lora_atlas.fit_pca(gram)
    assert pca.eigenvalues == pytest.approx(eigenvalues, rel=1e-5)
    assert pca.explained_variance_ratio == pytest.approx(eigenvalues / eigenvalues.sum(), rel=1e-5)
    assert np.abs(pca.scores) == pytest.approx(np.abs(left_vectors * singular_values)[:, :11], abs=1e-3)


@pytest.mark.parametrize("centred", [False, True])
def test_cosines_match_dense(centred, gram, shared_zoo):
    vectors = read_dense_vectors(shared_zoo.directory)
    if centred:
        vectors -= vectors.mean(axis=0)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    assert lora_atlas.compute_cosines(gram, centred=centred).matrix == pytest.approx(vectors @ vectors.T, abs=1e-6)


def test_study_figures_are_reproduced(data):
    published = json.loads((data / "study/published_figures.json").read_text())
    gram = lora_atlas.read_gram(data / "study/gram.npz")
    shares = lora_atlas.fit_pca(gram).explained_variance_ratio
    assert shares[:20] == pytest.approx(published["pca_exact_134"]["share_top20"], abs=2e-5)

    cosines = lora_atlas.compute_cosines(gram, centred=True)
    grid = published["parallel_analysis"]
    retained_counts = dict(zip(grid["N"], grid["centred_unreduced"], strict=True))
    assert lora_atlas.run_parallel_analysis(cosines, observation_count=1528).retained_count == retained_counts[1528]

    solution = lora_atlas.fit_factor_model(cosines, labels=lora_atlas.read_labels(data / "study/traits.csv"))
    expected = np.genfromtxt(data / "study/loadings_centred_k5_oblimin.csv", delimiter=",")[1:, 1:6]
    pattern = solution.to_frame().sort_index().to_numpy()
    assert pattern * np.sign((pattern * expected).sum(axis=0)) == pytest.approx(expected, abs=0.003)


def test_array_functions_agree_with_a_build(gram, cosines, shared_zoo, planted_home):
    assert gram.matrix == pytest.approx(planted_home.fetch_gram(), abs=1e-3)
    scores = planted_home.fetch_column("SELECT score FROM pca_scores ORDER BY adapter, component")
    assert lora_atlas.fit_pca(gram).scores.ravel() == pytest.approx(scores, abs=1e-3)
    retention = lora_atlas.run_parallel_analysis(cosines)
    assert retention.retained_count == planted_home.fetch_metric("retained_k", "parallel_centred") == 2
    assert retention.margin == pytest.approx(planted_home.fetch_metric("margin", "parallel_centred"), abs=1e-5)
    solution = lora_atlas.fit_factor_model(cosines, labels=lora_atlas.read_labels(shared_zoo.labels_path))
    assert solution.oblimin.pattern == pytest.approx(planted_home.fetch_pattern("centred_k2"), abs=1e-5)


@pytest.mark.parametrize("convert_matrix", [pd.DataFrame, np.ndarray.tolist, np.float16, np.int64])
def test_gram_accepts_any_real_matrix(convert_matrix, gram):
    pca = lora_atlas.fit_pca(lora_atlas.Gram(pd.Index(gram.names), convert_matrix(gram.matrix)))
    assert pca.names == gram.names
    assert pca.eigenvalues == pytest.approx(lora_atlas.fit_pca(gram).eigenvalues, rel=0.01)


def test_array_functions_accept_numpy_options(shared_zoo):
    options = {"tolerance": np.float32(0.005), "include": ("a0*",), "exclude": np.array(["a08", "a09"])}
    gram = lora_atlas.compute_gram(shared_zoo.directory, checkpoints=np.False_, **options)
    assert len(gram.names) == 8
    assert 0 < gram.error_bound <= 0.005
    cosines = lora_atlas.compute_cosines(gram, centred=np.True_)
    retention = lora_atlas.run_parallel_analysis(cosines, observation_count=np.int32(300), seed=np.uint8(1))
    assert retention.observation_count == 300
    assert lora_atlas.fit_factor_model(cosines, factor_count=np.int64(2), kaiser=np.False_).name == "centred_k2"


def test_home_accepts_numpy_options(atlas_home):
    one = np.int64(1)
    assert len(atlas_home.run_query("FROM pca_scores WHERE component = ?", [one])) == 12
    query = "SELECT count(*) FROM adapters WHERE adapter IN $names"
    assert atlas_home.fetch_rows(query, {"names": pd.Series(["a00", "a01"])}).rows == [(2,)]
    assert not any(atlas_home.diff_builds(one, one).changes.values())
    assert atlas_home.format_lineage("pca", build_id=one) == atlas_home.format_lineage("pca")
    assert atlas_home.plan_prune(keep_count=one).builds == []


def test_array_functions_expand_tilde(user_directory):
    write_planted_zoo(user_directory / "zoo")
    (user_directory / "settings.toml").write_text('exclude = ["a00"]')
    gram = lora_atlas.compute_gram("~/zoo", settings_path="~/settings.toml", output_path="~/first.npz")
    lora_atlas.write_gram(gram, Path("~/second.npz"))
    assert len(gram.names) == 11
    for name in ("first.npz", "second.npz"):
        assert np.array_equal(lora_atlas.read_gram(f"~/{name}").matrix, gram.matrix)
    assert len(lora_atlas.read_labels("~/zoo.csv").labels) == 12
    assert list(Path.cwd().iterdir()) == []


def test_home_expands_tilde(planted_home, shared_zoo, user_directory):
    planted_home.copy_to(user_directory / "atlas")
    atlas_home = lora_atlas.open_home("~/atlas")
    atlas_home.export_direction("pc1", output_directory="~/pc1", rank=np.int64(64))
    vectors = read_dense_vectors(shared_zoo.directory)
    expected_direction = np.linalg.svd(vectors - vectors.mean(axis=0), full_matrices=False).Vh[0]
    [update] = flatten_updates([read_updates(user_directory / "pc1")])
    assert abs(update @ expected_direction) == pytest.approx(np.linalg.norm(vectors, axis=1).mean(), rel=1e-5)
    assert [projection.adapter for projection in atlas_home.project_adapters("~/pc1").projections] == ["pc1"]
    with pytest.raises(lora_atlas.InputError, match=re.escape(f"{user_directory}/atlas/atlas.toml is a file")):
        atlas_home.write_report("~/atlas/atlas.toml")
    assert list(Path.cwd().iterdir()) == []


def test_build_runs_in_a_thread_with_numpy_settings(built_home):
    atlas_home = lora_atlas.open_home(built_home.directory)
    with ThreadPoolExecutor(1) as pool:
        build = pool.submit(atlas_home.run_build, seed=np.int64(0), kaiser=np.True_, exclude=()).result()
    assert (build.build_id, build.failed_checks) == (2, [])
    assert "seed = 0\nkaiser = true\nexclude = []" in (built_home.directory / "atlas.toml").read_text()
    assert [row[0] for row in atlas_home.list_builds().rows] == ["1", "2*"]


# Each expression sees the names in `lora_atlas`, and the variables of test_invalid_input_raises_value_error.
INVALID_CALLS = {
    "fit_pca(gram.matrix)": "`gram` has the type ndarray; expected a Gram from compute_gram",
    "compute_cosines(gram.to_frame())": "`gram` has the type DataFrame",
    "write_gram('gram.npz', gram)": "`gram` has the type str",
    "write_gram(gram, 'gram.csv')": "End the name with .npz",
    "fit_pca(Gram(gram.matrix, gram.names))": "`gram.names[0]` has the type ndarray; expected a str",
    "fit_pca(Gram(gram.names[:3], gram.matrix))": "shape (12, 12), for 3 names",
    "fit_pca(Gram(('a',) * 12, gram.matrix))": "the name 'a' is empty or repeated",
    "fit_pca(Gram((), np.zeros((0, 0))))": "expected a non-empty square matrix",
    "fit_pca(Gram(gram.names, np.triu(gram.matrix)))": "not symmetric",
    "fit_pca(Gram(gram.names, gram.matrix * np.nan))": "not finite",
    "fit_pca(Gram(gram.names, gram.matrix * 0))": "fewer than two adapters",
    "compute_cosines(gram, centred='no')": "centred='no'; expected True or False",
    "run_parallel_analysis(gram)": "expected the CosineMatrix from compute_cosines",
    "run_parallel_analysis(cosines, observation_count=3)": "observation_count=3; expected an integer >= 10",
    "run_parallel_analysis(cosines, observation_count=10**30)": "expected an integer <= 1000000000",
    "fit_factor_model(cosines.matrix)": "expected the CosineMatrix from compute_cosines",
    "fit_factor_model(cosines, factor_count=2.5)": "factor_count=2.5; expected an integer",
    "fit_factor_model(cosines, factor_count=True)": "factor_count=True; expected an integer",
    "fit_factor_model(cosines, factor_count=50)": "at most 6 factors, not 50",
    "fit_factor_model(cosines, labels=zoo.labels_path)": "expected the LabelFile from read_labels",
    "read_labels('missing.csv')": "missing.csv: No such file",
    "read_labels(gram.to_frame())": "`path` has the type DataFrame; expected a path",
    "read_labels(zoo.labels_path, not_targets='Lexicon')": "expected a list of strings, such as ['Lexicon']",
    "read_gram('missing.npz')": "missing.npz does not exist",
    "compute_gram('missing')": "missing does not exist",
    "compute_gram([zoo.directory, 1])": "has the type int; expected a path",
    "compute_gram(zoo.directory, tolerence=0.01)": "Did you mean `tolerance`?",
    "compute_gram(zoo.directory, tolerance=2)": "cannot be 2",
    "compute_gram(zoo.directory, settings_path='missing.toml')": "missing.toml does not exist",
    "open_home(home)": "`directory` has the type AtlasHome; expected a path",
    "open_home(zoo.labels_path)": "is a file; expected a directory",
    "open_home('new').run_build()": "No source is set",
    "open_home('new').run_build(gram)": "`source` has the type Gram; expected a path",
    "open_home('new').run_build(zoo.directory, labels=read_labels(zoo.labels_path))": "`labels` has the type LabelFile",
    "open_home('new').run_build(zoo.directory, labels='missing.csv')": "missing.csv does not exist",
    "open_home('new').run_build(zoo.directory, factor=2)": "Did you mean `factors`?",
    "home.run_query('FROM loading')": "loading does not exist",
    "home.run_query('DROP VIEW gram')": "Expected one read-only query",
    "home.run_query('FROM loadings WHERE solution = ?', 'centred_k2')": "passed as a list",
    "home.fetch_rows(None)": "`query` has the type NoneType",
    "home.diff_builds(1, 99)": "There is no build 99",
    "home.diff_builds('1*', 1)": "first_build_id='1*'; expected an integer",
    "home.format_lineage('pcx')": "has no asset pcx",
    "home.write_report(zoo.labels_path)": "is a file; expected a new or existing directory",
    "home.export_direction(1, output_directory='out')": "`direction` has the type int",
    "home.export_direction('pc99', output_directory='out')": "has no direction pc99",
    "home.project_adapters([gram])": "`locations[0]` has the type Gram",
    "home.compare_with(None)": "expected a path or an AtlasHome",
    "home.plan_prune(keep_count=1.5)": "keep_count=1.5; expected an integer",
    "home.run_prune(1)": "expected the PrunePlan from plan_prune",
    "home.prepare_ui(port=99999)": "port=99999; expected an integer <= 65535",
}


@pytest.mark.parametrize("expression", INVALID_CALLS)
def test_invalid_input_raises_value_error(expression, gram, cosines, shared_zoo, atlas_home, user_directory):
    variables = {"np": np, "gram": gram, "cosines": cosines, "zoo": shared_zoo, "home": atlas_home}
    with pytest.raises(ValueError, match=re.escape(INVALID_CALLS[expression])) as error:
        eval(expression, vars(lora_atlas) | variables)
    assert isinstance(error.value, lora_atlas.InputError | lora_atlas.NotApplicableError | lora_atlas.QueryError)
    assert list(Path.cwd().iterdir()) == []


def test_unbuilt_home_raises_catalog_error(user_directory):
    atlas_home = lora_atlas.open_home()
    assert repr(atlas_home) == f"AtlasHome('{Path.cwd()}/atlas')"
    with pytest.raises(lora_atlas.CatalogError, match="does not exist yet"):
        atlas_home.run_query("FROM gram")
    assert list(Path.cwd().iterdir()) == []


def test_non_convergence_is_a_warning(cosines, monkeypatch):
    extract_briefly = partial(extract_principal_axes, max_iterations=2)
    monkeypatch.setattr("assets_pkg.analysis.solution.extract_principal_axes", extract_briefly)
    with pytest.warns(lora_atlas.ConvergenceWarning, match="did not converge in 2 iterations") as records:
        solution = lora_atlas.fit_factor_model(cosines, factor_count=2)
    assert [record.filename for record in records] == [__file__]
    assert not solution.extraction.has_converged


def test_cautions_are_logged(zoo, caplog, capfd):
    PlantedZoo(zoo.directory, initialization=1).write_adapter("other")
    lora_atlas.compute_gram(zoo.directory)
    [record] = caplog.records
    assert (record.name, record.levelname) == ("lora_atlas", "WARNING")
    assert "2 different random initializations" in record.getMessage()
    assert capfd.readouterr() == ("", "")


def test_session_prints_nothing_and_keeps_process_state(tmp_path):
    write_planted_zoo(tmp_path / "adapters").labels_path.rename(tmp_path / "labels.csv")
    script_path = Path(__file__).with_name("python_api_session.py")
    result = subprocess.run([sys.executable, "-P", script_path], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, ""), result.stderr


TYPED_SCRIPT = """\
import lora_atlas

gram = lora_atlas.compute_gram("adapters")
reveal_type(lora_atlas.fit_pca(gram).names)
reveal_type(lora_atlas.open_home("atlas").run_build().build_id)
lora_atlas.fit_pca("gram.npz")
"""
# Analysing the dependencies would take most of a minute.
MYPY_CONFIG = """\
[mypy]
strict = True
follow_imports = skip
follow_imports_for_stubs = True
[mypy-lora_atlas,assets_pkg.api.*,assets_pkg.analysis.gram,assets_pkg.analysis.pca,assets_pkg.operations.build]
follow_imports = normal
"""


def test_mypy_sees_the_types(tmp_path):
    (tmp_path / "script.py").write_text(TYPED_SCRIPT)
    (tmp_path / "mypy.ini").write_text(MYPY_CONFIG)
    command = [sys.executable, "-m", "mypy", "--no-error-summary", "--cache-dir", "/dev/null", "script.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.replace("builtins.", "").splitlines() == [
        'script.py:4: note: Revealed type is "tuple[str, ...]"',
        'script.py:5: note: Revealed type is "int"',
        'script.py:6: error: Argument 1 to "fit_pca" has incompatible type "str"; expected "Gram"  [arg-type]',
    ]
