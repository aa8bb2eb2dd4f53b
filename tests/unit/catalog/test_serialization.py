from dataclasses import dataclass, make_dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from assets_pkg._utils.arrays import Array
from catalog.serialization import read_value, write_value


@dataclass(frozen=True)
class Inner:
    matrix: Array
    bound: float


@dataclass(frozen=True)
class Outer:
    names: tuple[str, ...]
    parts: dict[str, Inner]
    optional: Array | None = None


VALUE = Outer(("a", "caf\udce9"), {"x": Inner(np.arange(6, dtype=np.float32).reshape(2, 3).T, np.float64("inf"))})


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    path = tmp_path_factory.mktemp("values") / "value.npz"
    write_value(path, VALUE, Outer)
    return path.read_bytes()


def test_round_trip(content, tmp_path):
    (tmp_path / "value.npz").write_bytes(content)
    value = read_value(tmp_path / "value.npz", Outer)
    assert (value.names, value.optional, value.parts["x"].bound) == (VALUE.names, None, np.inf)
    np.testing.assert_array_equal(value.parts["x"].matrix, VALUE.parts["x"].matrix, strict=True)


@given(position=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 7), truncate=st.booleans())
def test_damaged_file_is_a_miss(position, bit, truncate, content, tmp_path):
    damaged = bytearray(content)
    index = int(position * len(damaged))
    damaged[index] ^= 1 << bit
    (tmp_path / "value.npz").write_bytes(damaged[:index] if truncate else damaged)
    assert read_value(tmp_path / "value.npz", Outer) is None


@pytest.mark.parametrize(("new_field", "is_hit"), [("bound", True), ("error_bound", False)])
def test_renamed_field_is_a_miss_even_with_a_default(new_field, is_hit, tmp_path):
    def define_type(field_name):
        inner_type = make_dataclass("Inner", [(field_name, float, 0.0)])
        return make_dataclass("Outer", [("inner", inner_type)]), inner_type

    old_type, old_inner_type = define_type("bound")
    write_value(tmp_path / "value.npz", old_type(old_inner_type(0.5)), old_type)
    assert (read_value(tmp_path / "value.npz", define_type(new_field)[0]) is not None) == is_hit


def test_object_array_is_never_pickled(tmp_path):
    with pytest.raises(ValueError, match="allow_pickle"):
        write_value(tmp_path / "value.npz", np.array([{}], object), np.ndarray)
    assert list(tmp_path.iterdir()) == []
