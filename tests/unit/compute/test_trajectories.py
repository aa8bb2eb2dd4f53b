"""Trajectories against dense float64 updates."""

import shutil

import numpy as np
import pytest

from assets_pkg.analysis.trajectories import THINNED_REASON, measure_path, select_evenly
from assets_pkg.api.trajectories import compute_trajectories
from assets_pkg.assets.execution.fingerprints import compute_fingerprints
from assets_pkg.compute.adapter_index import index_adapters
from assets_pkg.compute.executor import open_executor
from assets_pkg.compute.trajectories import CHANGED_REASON, process_checkpoints
from assets_pkg.compute.zoo import hash_adapters
from assets_pkg.config import Settings
from assets_pkg.errors import InputError, NotApplicableError
from tests.helpers.zoos import WEIGHTS_FILE, edit_config, flatten_updates, generate_factors, read_updates, write_adapter

SHAPES = {"layers.0.q": (6, 5), "layers.0.up": (6, 7)}
NAMES = ["a/checkpoint-4", "a/checkpoint-8", "a/checkpoint-16", "a", "b/checkpoint-8", "b/checkpoint-16", "c"]
MEMBERS = ["a", "b/checkpoint-16", "c"]


def write_adapters(directory, names, first_seed=0):
    for seed, name in enumerate(names, first_seed):
        write_adapter(directory / name, generate_factors(seed, shapes=SHAPES))
    return directory


def read_vectors(directory, names, metric="frobenius", suffix=""):
    return flatten_updates(
        [
            {
                module: update @ update.T if metric == "output" else update
                for module, update in read_updates(directory / name).items()
                if module.endswith(suffix)
            }
            for name in names
        ]
    )


def assert_measures_match_dense(frame, directory, suffix=""):
    for _, run in frame.groupby("run"):
        vectors = read_vectors(directory, run.checkpoint, suffix=suffix)
        steps = np.diff(vectors, axis=0, prepend=0)
        norms = np.linalg.norm(vectors, axis=1)
        lengths = np.linalg.norm(steps, axis=1)
        angles = np.degrees(np.arccos((steps[1:] * steps[:-1]).sum(axis=1) / lengths[1:] / lengths[:-1]))
        np.testing.assert_allclose(run.norm, norms, rtol=1e-5)
        np.testing.assert_allclose(run.step_length, lengths, rtol=1e-5)
        np.testing.assert_allclose(run.turning_angle, [np.nan, *angles], atol=1e-3)
        np.testing.assert_allclose(run.cosine_with_final, vectors @ vectors[-1] / norms / norms[-1], atol=1e-5)


@pytest.mark.parametrize(("metric", "suffix"), [("frobenius", ""), ("output", "up")])
def test_measures_and_scores_match_dense(tmp_path, metric, suffix):
    write_adapters(tmp_path, NAMES)
    result = compute_trajectories(tmp_path, metric=metric, modules=[suffix] if suffix else [])
    frame = result.to_frame()
    assert list(frame.checkpoint) == NAMES[:-1]
    assert [point.step for point in result.points] == [4, 8, 16, None, 8, 16]
    assert list(frame.checkpoint[frame.is_final]) == list(frame.checkpoint[frame.is_member]) == MEMBERS[:2]
    assert_measures_match_dense(frame, tmp_path, suffix)

    members = read_vectors(tmp_path, MEMBERS, metric, suffix)
    components = np.linalg.svd(members - members.mean(axis=0), full_matrices=False)[2][:2]
    expected = (read_vectors(tmp_path, frame.checkpoint, metric, suffix) - members.mean(axis=0)) @ components.T
    expected *= np.sign((expected * result.scores).sum(axis=0))
    np.testing.assert_allclose(result.scores, expected, atol=1e-5 * np.abs(expected).max())


def test_many_runs_share_passes(tmp_path):
    write_adapters(tmp_path, [f"run{run}/step_{step}" for run in range(9) for step in (1, 2)])
    frame = compute_trajectories(tmp_path, metric="frobenius").to_frame()
    assert len(frame) == 18
    assert_measures_match_dense(frame, tmp_path)


def test_checkpoints_that_are_members_have_trajectories(tmp_path):
    write_adapters(tmp_path, NAMES)
    for source, settings, point_count in ((tmp_path, {"checkpoints": True}, 6), (tmp_path / "b", {}, 2)):
        frame = compute_trajectories(source, **settings).to_frame()
        assert frame.is_member.sum() == len(frame) == point_count
        assert_measures_match_dense(frame, source)


def test_final_adapter_that_equals_last_checkpoint_is_one_point(tmp_path):
    write_adapters(tmp_path, ["a/step_1", "a/step_2"])
    shutil.copytree(tmp_path / "a/step_2", tmp_path / "a/final")
    result = compute_trajectories(tmp_path)
    assert [(point.checkpoint, point.step) for point in result.points] == [("a/step_1", 1), ("a/final", 2)]
    assert result.scores.shape == (2, 0)


def test_steps_within_rounding_error_are_nan():
    vectors = np.array([[0, 0], [1, 0], [1, 1e-4], [1, 1e-4], [1, 1], [0, 1]])
    _, lengths, angles, cosines = measure_path(vectors @ vectors.T, np.arange(6) == 3).T
    np.testing.assert_allclose(lengths, [0, 1, np.nan, 0, 1 - 1e-4, 1])
    np.testing.assert_allclose(angles, [np.nan] * 5 + [90])
    assert np.isnan(cosines[0])


def test_limit_thins_runs_evenly(tmp_path):
    assert select_evenly([1, 11, 11], 7) == [[0], [2, 5, 8], [2, 5, 8]]
    assert sum(map(len, select_evenly([5, 5, 5], 2))) == 2
    write_adapters(tmp_path, NAMES)
    result = compute_trajectories(tmp_path, trajectory_checkpoints=2)
    assert [point.checkpoint for point in result.points if not point.is_member] == ["a/checkpoint-8", "b/checkpoint-8"]
    assert [item.reason for item in result.skipped_checkpoints] == [THINNED_REASON] * 2
    with pytest.raises(NotApplicableError, match="is 0"):
        compute_trajectories(tmp_path, trajectory_checkpoints=0)


def test_unusable_checkpoints_are_left_out_and_named(tmp_path, caplog):
    unusable_names = ["a/checkpoint-1", "a/checkpoint-2", "b/checkpoint-20", "b/checkpoint-24", "b/checkpoint-28"]
    write_adapters(tmp_path, NAMES + unusable_names)
    edit_config(tmp_path / "a/checkpoint-1", base_model_name_or_path="org/other")
    nan_factors = {module: (a * np.nan, b) for module, (a, b) in generate_factors(0, shapes=SHAPES).items()}
    for name in ("a/checkpoint-2", "b/checkpoint-20"):
        write_adapter(tmp_path / name, nan_factors)
    truncated_path = tmp_path / "b/checkpoint-24" / WEIGHTS_FILE
    truncated_path.write_bytes(truncated_path.read_bytes()[:-9])
    (tmp_path / "b/checkpoint-28" / WEIGHTS_FILE).unlink()
    result = compute_trajectories(tmp_path)
    assert [point.checkpoint for point in result.points] == NAMES[:-1]
    assert [item.checkpoint for item in result.skipped_checkpoints] == unusable_names
    assert "5 unusable checkpoints: a/checkpoint-1" in caplog.text
    with pytest.raises(InputError, match="checkpoint-24"):
        compute_trajectories(tmp_path, include=["b/checkpoint-24"])


def test_checkpoint_contents_determine_digest_and_fingerprint(tmp_path):
    source = write_adapters(tmp_path / "zoo", NAMES)
    settings = Settings(source=str(source))
    with open_executor(settings, tmp_path / "cache") as executor:
        members = hash_adapters(executor, index_adapters(executor, str(source), settings))

        def read_state():
            digest = process_checkpoints(executor, str(source), members, settings, 9, lambda item: item.digest)
            return digest, compute_fingerprints(executor.engine, settings).source_files

        original_state = read_state()
        assert read_state() == original_state
        write_adapters(source, ["a/checkpoint-4"], first_seed=50)
        assert set(read_state()).isdisjoint(original_state)

        def delete_checkpoint(checkpoints):
            shutil.rmtree(source / "a/checkpoint-4", ignore_errors=True)
            executor.verify_unchanged(checkpoints.zoo.signatures)
            return checkpoints.skipped_checkpoints

        skipped = process_checkpoints(executor, str(source), members, settings, 9, delete_checkpoint)
        assert skipped == [("a", "a/checkpoint-4", CHANGED_REASON)]
