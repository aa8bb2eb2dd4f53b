"""The parts of steering that need no model."""

import math

import numpy as np
import pytest

from assets_pkg.cli.steer_command import parse_strengths
from assets_pkg.errors import InputError
from assets_pkg.model import loading
from assets_pkg.model.dose import UnreachableDoseError, search_strength
from assets_pkg.model.prompts import read_prompts
from assets_pkg.model.steering import is_looping
from assets_pkg.operations.steer import draw_control

TEN_WORDS = "a b c d e f g h i j "


@pytest.mark.parametrize(
    ("response", "expected"),
    [(TEN_WORDS * 4, True), (TEN_WORDS * 3 + "a b c", False), ("no " * 13, True), ("no " * 12, False), ("", False)],
)
def test_loop_needs_four_occurrences_of_ten_words(response, expected):
    assert is_looping(response) is expected


@pytest.mark.parametrize("scale", [1e-7, 1, 1e4])
@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize(
    "compute_kl",
    [
        lambda x: x**2 * (1.8 if x < 0 else 1),
        lambda x: 0.26 * math.tanh(x**2),
        lambda x: x**6 if abs(x) < 3 else math.inf,
        lambda x: max(0.0, abs(x) - 0.5),
    ],
)
def test_search_finds_the_dose_at_any_scale(compute_kl, sign, scale):
    strength, kl = search_strength(lambda value: compute_kl(value / scale), 0.25, sign)
    assert strength * sign > 0
    assert kl == compute_kl(strength / scale) == pytest.approx(0.25, rel=0.02)


@pytest.mark.parametrize("compute_kl", [lambda x: 0.0, lambda x: 0.24 * math.tanh(x), lambda x: float(x > 2)])
def test_search_reports_an_unreachable_dose(compute_kl):
    with pytest.raises(UnreachableDoseError, match=r"0\.25 nats per token is unreachable at positive"):
        search_strength(compute_kl, 0.25, 1)


def test_control_is_orthogonal_and_has_the_same_norm():
    vectors = np.random.default_rng(0).normal(size=(4, 9)) * [[1], [10], [1e-3], [1]]
    coefficients = np.array([1.0, -0.2, 0, 0])
    direction = coefficients @ vectors
    first, repeated, other = (draw_control(vectors @ vectors.T, coefficients, seed) @ vectors for seed in (0, 0, 1))
    assert first @ direction == pytest.approx(0, abs=1e-9)
    assert np.linalg.norm(first) == pytest.approx(np.linalg.norm(direction))
    assert np.array_equal(first, repeated)
    assert not np.allclose(first, other)


@pytest.mark.parametrize("multiples", [[2.0], [1.0, 1.0, -3.0]])
def test_parallel_adapters_have_no_control(multiples):
    assert draw_control(np.outer(multiples, multiples), np.ones(len(multiples)), 0) is None


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("prompts.txt", "[INST] é\r\n\r\n b \r\n", "utf-8-sig"),
        ("prompts.txt", "[INST] é\nb", "utf-16"),
        ("prompts.txt", '[\n "[INST] é", "b"]', "cp1252"),
        ("prompts.json", '{"prompts": [{"text": "[INST] é"}, "", "b"]}', "utf-8"),
        ("prompts.jsonl", '{"prompt": "[INST] é"}\n{"prompt": "b"}\n', "utf-8"),
    ],
)
def test_prompts_are_read(name, text, encoding, tmp_path):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_prompts(tmp_path / name) == ["[INST] é", "b"]


@pytest.mark.parametrize(
    ("text", "message"), [('["a", "b"', "not valid JSON"), ('["a", 3]', "Item 2 of .* is 3"), (" \n", "no prompt")]
)
def test_invalid_prompts_are_rejected(text, message, tmp_path):
    (tmp_path / "prompts.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        read_prompts(tmp_path / "prompts.txt")


@pytest.mark.parametrize("values", [["-1,-0.5,2"], ["−1 -.5, 2e0"], ["-1", "-0.5,2"]])
def test_strengths_are_parsed(values):
    assert parse_strengths(values) == [-1, -0.5, 2]


@pytest.mark.parametrize("strengths", ["1;2", "nan", "0", "1e9", ""])
def test_invalid_strengths_are_rejected(strengths, planted_home):
    result = planted_home.run("steer", "pc1", "--strengths", strengths, expect_failure=True)
    assert "--strengths cannot be" in result.stderr


def test_missing_extra_is_reported(monkeypatch):
    monkeypatch.setattr(loading, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="Install the `model` extra"):
        loading.load_language_model("org/model")
