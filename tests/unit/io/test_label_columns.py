import json

import numpy as np
import pytest

from assets_pkg.assets.inputs import build_labels_result
from assets_pkg.assets.metadata import build_adapter_metadata_result
from assets_pkg.assets.value_types import AdapterSet
from assets_pkg.errors import InputError
from assets_pkg.io.labels import match_labels, read_labels
from assets_pkg.io.replicates import build_adapter_metadata, find_units_by_name

ADAPTERS = AdapterSet(("a", "b", "c", "d"), (), {}, None, (1, 1, 2, 0), (4, 8, 8, 8), (2.0, 1.0, 1.0, 1.0))
CSV = "Adapter,Family,runId,LR,Rank,mood\nc,Big Cat,1,0.5,x,-\nb,big_cat,2,NA,x,+\na,dog,1.0,2.125,y,+\n"


def read_label_result(directory, text, label_column=""):
    path = directory / "labels.csv"
    path.write_text(text, "utf-8")
    return build_labels_result(str(path), ADAPTERS, [], label_column)


@pytest.mark.parametrize("text", [CSV, CSV.replace(",", ";").replace(".", ","), f"Name,Ann\n{CSV}"])
def test_columns_follow_order_of_adapters(text, tmp_path):
    labels = read_label_result(tmp_path, text).value
    columns = {column.name: column for column in build_adapter_metadata_result(ADAPTERS, labels).value.columns}
    assert not labels.markers
    assert list(columns) == ["Family", "runId", "LR", "Rank", "mood", "file_rank", "scale", "initialization_group"]
    assert [name for name, column in columns.items() if column.numbers is not None] == ["LR", "file_rank", "scale"]
    np.testing.assert_array_equal(columns["LR"].numbers, [2.125, np.nan, 0.5, np.nan])
    assert columns["Family"].values == ("dog", "Big Cat", "Big Cat", "")
    assert columns["runId"].values == ("1", "2", "1", "")
    assert columns["mood"].values == ("+", "+", "-", "")
    assert columns["initialization_group"].values == ("1", "1", "2", "")


@pytest.mark.parametrize("missing_cell", ["inf", "#DIV/0!", "-"])
def test_formatted_and_non_finite_numbers_keep_column_numeric(missing_cell, tmp_path):
    [column] = read_label_result(tmp_path, f"adapter,x\na,\uff11\uff0e\uff15\nb,{missing_cell}\nc,12 %").value.columns
    np.testing.assert_array_equal(column.numbers, [1.5, np.nan, 12, np.nan])


def test_json_entries_may_omit_keys(tmp_path):
    text = json.dumps([{"name": "a", "Steps": 5}, {"adapter": "b"}, {"adapter": "c", "steps": 7}])
    columns = {column.name: column.values for column in read_label_result(tmp_path, text).value.columns}
    assert columns["Steps"] == ("5", "", "7", "")


def test_label_column_selects_markers(tmp_path):
    markers = read_label_result(tmp_path, CSV, "MOOD").value.markers
    assert {name: label.factor for name, label in markers.items()} == {"a": "+", "b": "+"}
    with pytest.raises(InputError, match="the column 'mood' appears to hold signs"):
        read_label_result(tmp_path, CSV, "family")
    with pytest.raises(InputError, match=r"no column named 'kind'.* Adapter, Family, runId"):
        read_label_result(tmp_path, CSV, "kind")


def test_changed_value_changes_fingerprint(tmp_path):
    assert (
        read_label_result(tmp_path, CSV).fingerprint != read_label_result(tmp_path, CSV.replace("dog", "x")).fingerprint
    )


def test_replicate_column_gives_units(tmp_path):
    labels = read_label_result(tmp_path, CSV).value
    assert build_adapter_metadata_result(ADAPTERS, labels, "family").value.units == ("dog", "Big Cat", "Big Cat", "d")
    assert build_adapter_metadata_result(ADAPTERS, None, "adapter").value.units == ADAPTERS.names
    with pytest.raises(InputError, match=r"replicate_column='x' .* Family, runId"):
        build_adapter_metadata_result(ADAPTERS, labels, "x")


@pytest.mark.parametrize(
    ("template", "expected_unit"),
    [
        ("joy_s{}", "joy"),
        ("joy-Seed{}", "joy"),
        ("joy/seed_{}", "joy"),
        ("seed{}/joy", "joy"),
        ("joy_seed={}_lr1", "joy_lr1"),
        ("run/checkpoint-{}", "run"),
        ("joy_s{0}/checkpoint-{0}", "joy"),
        *((template, None) for template in ("a0{}", "task_{}", "layers{}", "v{}", "s{}", "seed{}", "checkpoint-{}")),
    ],
)
def test_replicates_are_found_by_name(template, expected_unit):
    names = (template.format(1), template.format(2), "other_s1")
    assert find_units_by_name(names) == ((expected_unit, expected_unit, "other_s1") if expected_unit else names)


def test_final_adapter_joins_only_its_checkpoints():
    names = ["run/checkpoint-5", "run/final", "zoo/joy_final", "zoo/fear_final"]
    assert find_units_by_name(names) == ("run", "run", *names[2:])


def test_run_name_labels_its_checkpoints(tmp_path):
    (tmp_path / "labels.csv").write_text("adapter,factor\njoy,A\nfear,B\nfear/checkpoint-2,C")
    names = ["fear/checkpoint-2", "fear/final", "joy/checkpoint-16"]
    matched = match_labels(read_labels(tmp_path / "labels.csv"), names)
    assert [matched.markers[name].factor for name in names] == ["C", "B", "A"]
    assert not matched.labels_without_adapter


def test_stray_text_in_numeric_column_is_missing(tmp_path, caplog):
    rows = [f"a{index},{loss}" for index, loss in enumerate(["failed", *np.arange(9) / 4])]
    (tmp_path / "labels.csv").write_text("\n".join(["adapter,loss", *rows]))
    [column] = read_labels(tmp_path / "labels.csv").columns
    assert np.array_equal(column.numbers, [np.nan, *np.arange(9) / 4], equal_nan=True)
    assert "'failed' on line 2" in caplog.text


def test_copies_and_seeds_share_a_unit():
    names = ["a", "a_backup", "b_s0/checkpoint-4", "b_s1/final", "cSeed0", "cSeed1", "negated"]
    vectors = np.eye(5)[[0, 0, 1, 2, 3, 4, 0]] * np.array([1, 2, 1, 1, 1, 1, -1])[:, None]
    metadata = build_adapter_metadata(names, None, "", vectors @ vectors.T)
    assert metadata.units == ("a", "a", "b", "b", "c", "c", "negated")
