"""A base model on a Volume, with the real Modal client against a fake server."""

import numpy as np
from safetensors.numpy import save_file

from tests.helpers.fake_modal_server import FakeModalServer
from tests.helpers.zoos import compute_cosine_error
from tests.interop.test_modal import run_modal_gram


def test_full_fine_tunes_on_volumes(tmp_path):
    base_weight, *updates = np.random.default_rng(0).standard_normal((3, 10, 12)).astype(np.float32)
    with FakeModalServer(tmp_path / "modal") as server:
        weights = {"zoo/base": base_weight, "zoo/a": base_weight + updates[0], "zoo/b": base_weight + updates[1]}
        for path, weight in weights.items():
            (server.volumes_directory / path).mkdir(parents=True)
            save_file({"model.layers.0.q.weight": weight}, server.volumes_directory / path / "model.safetensors")
        run_modal_gram(server, "modal://zoo", tmp_path, settings_text='base_model = "modal://zoo/base"')
        output = run_modal_gram(
            server, "modal://zoo/a", tmp_path, settings_text=f'base_model = "{tmp_path}"', expect_failure=True
        )
    assert "--base-model modal://VOLUME/PATH" in output
    vectors = np.reshape(updates, (2, -1)).astype(float)
    with np.load(tmp_path / "gram.npz") as arrays:
        assert list(arrays["names"]) == ["a", "b"]
        assert compute_cosine_error(arrays["G"], vectors @ vectors.T) < 1e-5
