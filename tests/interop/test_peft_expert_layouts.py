"""Per-expert adapters beside PEFT's own fused re-save of them, through `gram`, `place`, `compare` and `export`."""

import copy
import json

import numpy as np
import pytest
from peft import PeftModel

from tests.helpers.cli import run_gram_command
from tests.helpers.home import HomeClient
from tests.helpers.zoos import compute_cosine_error, flatten_updates, generate_factors, write_adapter
from tests.interop.test_peft import compute_merged_update, create_base_model, load_update

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

PROJECTION_SHAPES = {"gate_proj": (16, 10), "up_proj": (16, 10), "down_proj": (10, 16)}
MODULE_SHAPES = {f"model.layers.{layer}.self_attn.q_proj": (16, 16) for layer in range(2)} | {
    f"model.layers.{layer}.mlp.experts.{expert}.{projection}": shape
    for layer in range(2)
    for expert in range(3)
    for projection, shape in PROJECTION_SHAPES.items()
}


@pytest.fixture
def vectors(tmp_path):
    """Write the zoos `zoo/per_expert` and `zoo/fused`, and return the merged updates, which are the same for both."""
    base_model = create_base_model("moe")
    updates = []
    for seed in range(3):
        factors = generate_factors(seed, 2, MODULE_SHAPES)
        directory = tmp_path / f"zoo/per_expert/{seed}"
        write_adapter(directory, factors, target_modules=["q_proj", *PROJECTION_SHAPES])
        peft_model = PeftModel.from_pretrained(copy.deepcopy(base_model), directory)
        peft_model.save_pretrained(tmp_path / f"zoo/fused/{seed}", save_embedding_layers=False)
        updates.append(compute_merged_update(base_model, peft_model))
    return flatten_updates(updates)


def test_mixed_zoo_matches_merged_updates(vectors, home, tmp_path):
    expected_gram = np.tile(vectors @ vectors.T, (2, 2))
    assert compute_cosine_error(run_gram_command(tmp_path / "zoo", tmp_path)["G"], expected_gram) < 1e-5
    home.run("build", tmp_path / "zoo")
    home.run("export", "mean", "-o", tmp_path / "export")
    [exported] = flatten_updates([load_update(create_base_model("moe"), tmp_path / "export")])
    mean = vectors.mean(axis=0)
    assert exported / np.linalg.norm(exported) == pytest.approx(mean / np.linalg.norm(mean), abs=1e-6)


def test_place_and_compare_across_layouts(vectors, tmp_path):
    homes = {layout: HomeClient(tmp_path / f"home_{layout}") for layout in ("per_expert", "fused")}
    for layout, home in homes.items():
        home.run("build", tmp_path / "zoo" / layout)
    for layout, other_layout in (("per_expert", "fused"), ("fused", "per_expert")):
        home = homes[layout]
        home.run("compare", homes[other_layout].directory)
        products = home.fetch_column("SELECT inner_product FROM comparison_gram ORDER BY adapter_a, adapter_b")
        assert compute_cosine_error(np.reshape(products, (3, 3)), vectors @ vectors.T) < 1e-5
        rows = json.loads(home.run("place", tmp_path / "zoo" / other_layout / "1", "--format", "json").stdout)
        assert {row["name"]: row["value"] for row in rows if row["measure"] == "cosine"}["1"] == pytest.approx(1)
