import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from assets_pkg.errors import InputError
from assets_pkg.io.labels import check_labels_matched, match_labels, read_labels
from tests.helpers.workbooks import write_workbook

VALID_CSV = "adapter,factor,keying\nkind,A,1\nself_pitying,ES,-1\nodd,,\n"
JSON_ENTRIES = [
    {"trait": "Kind", "factor": "A", "keyed": "+"},
    {"trait": "Self-pitying", "factor": "ES", "keyed": "-"},
    {"trait": "Odd", "factor": "Lexicon", "keyed": None},
]
ADAPTER_NAMES = ("kind", "odd", "self_pitying")
FUZZ_TOKENS = ["adapter", "factor", "keying", "kind", "A", "-1", "+", *',;\t\n\r"[]{}: \0']


def match_content(directory, content, adapter_names=ADAPTER_NAMES):
    path = directory / "labels.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return match_labels(read_labels(path, ["Lexicon"]), adapter_names)


def read_markers(directory, content, adapter_names=ADAPTER_NAMES):
    matched = match_content(directory, content, adapter_names)
    return {name: (label.factor, label.keying) for name, label in matched.markers.items()}


@pytest.mark.parametrize(
    "text",
    [
        VALID_CSV,
        VALID_CSV.replace(",", ";"),
        VALID_CSV.replace(",", "\t"),
        VALID_CSV.replace(",", " , "),
        "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
        "Our labels, v2\n\n" + VALID_CSV.replace("\n", "\n,,\n"),
        "Trait;Factor;Keyed\nKIND;A;1,0\nSelf Pitying;ES;−1\nodd;Lexicon;0",
        '"","name","factor","keying"\n"1","kind","A",1\n"2","self-pitying","ES",-1\n"3","odd",NA,NA',
        "keying,note,factor,adapter\n+,x,A,kind\n-,,ES,self_pitying",
        VALID_CSV.replace("1\n", "1.0E+00\n"),
        json.dumps(JSON_ENTRIES),
        json.dumps(JSON_ENTRIES).encode("utf-16"),
        VALID_CSV.encode("utf-16"),
        VALID_CSV.replace("-1", "–1").encode("cp1252"),
        'adapter;factor;keying;note\n"kind" ;A;1;"two\nlines; or, more"\nself_pitying;ES;-1;5" disk',
        "adapter,factor,keying,valence\nkind,A,1,-\nself_pitying,ES,-1,+",
    ],
)
def test_dialects_give_same_markers(text, tmp_path):
    assert read_markers(tmp_path, text) == {"kind": ("A", 1), "self_pitying": ("ES", -1)}


def test_keying_defaults_to_positive(tmp_path):
    assert read_markers(tmp_path, "name,factor\nkind,Warmth") == {"kind": ("Warmth", 1)}


def format_extra_column(heading, values, is_json):
    entries = [
        {"adapter": name, "factor": "A", heading: value} for name, value in zip(ADAPTER_NAMES, values, strict=True)
    ]
    if is_json:
        return json.dumps(entries)
    return "\n".join(",".join(map(str, cells)) for cells in [entries[0], *(entry.values() for entry in entries)])


@pytest.mark.parametrize("is_json", [False, True])
@pytest.mark.parametrize(
    ("heading", "values"),
    [
        ("pole", ["+", "-", "+"]),
        ("valence", [1, -1, 0]),
        ("x", [1.0, -1.0, 1.0]),
        ("richtung", ["Positive", "Negative", "?"]),
        ("end", ["high", "low", "high"]),
        ("x", ["", "-", ""]),
        ("is_reversed", [False, True, False]),
        ("isreversed", [False, True, False]),
        ("is_negative", [0, 1, 0]),
        ("scoring", ["F", "R", "F"]),
        ("x", ["", "R", ""]),
        ("loading", [0.7, -0.6, 0.5]),
        ("sign", [0.7, -0.6, 0.5]),
    ],
)
def test_signs_under_another_heading_are_rejected(heading, values, is_json, tmp_path):
    with pytest.raises(InputError, match=f"no column named keying, but the column '{heading}'"):
        read_markers(tmp_path, format_extra_column(heading, values, is_json))


@pytest.mark.parametrize("is_json", [False, True])
@pytest.mark.parametrize(
    ("heading", "values"),
    [
        ("seed", [0, 1, 1]),
        ("eval_gain", [0.7, -0.6, 1]),
        ("max_steps", [-1, -1, 500]),
        ("max_steps", [-1, 1, 500]),
        ("lr", ["low", "high", "low"]),
        ("notes", ["", "-", ""]),
        ("flip_aug", [True, False, True]),
        ("dataset_key", ["x", "y", "x"]),
        ("keywords", ["warm", "-", "sad"]),
        ("policy", ["dpo", "sft", "dpo"]),
        ("pole", ["+", "+", "+"]),
    ],
)
def test_metadata_columns_are_allowed(heading, values, is_json, tmp_path):
    markers = read_markers(tmp_path, format_extra_column(heading, values, is_json))
    assert markers == dict.fromkeys(ADAPTER_NAMES, ("A", 1))


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("Emotional Stability", "Emotional_Stability", True),
        ("EmotionalStability", "emotional-stability", True),
        ("Factor 1", "factor1", True),
        ("Warmth", "Warmth.", True),
        ("a", "A", False),
        ("ES", "ES-", False),
        ("F1-2", "F12", False),
    ],
)
def test_factor_spellings(first, second, is_same, tmp_path):
    markers = read_markers(tmp_path, f"adapter,factor\nkind,{first}\nodd,{second}")
    assert markers == {"kind": (first, 1), "odd": (first if is_same else second, 1)}


def test_workbook_is_read(tmp_path):
    rows = [["Labels"], [], [None, "Adapter", "Factor", "Keying"], [None, "naïve", "A", -1], [None, 100, 2, 1]]
    labels = read_labels(write_workbook(tmp_path / "labels.xlsx", rows)).labels
    assert [(label.name, label.factor, label.keying) for label in labels] == [("naïve", "A", -1), ("100", "2", 1)]


def test_similar_names_require_exact_match(tmp_path):
    assert read_markers(tmp_path, "name,factor\na_b,X\na-b,Y", ("a_b", "a-b")) == {"a_b": ("X", 1), "a-b": ("Y", 1)}
    with pytest.raises(InputError, match="AB is ambiguous"):
        read_markers(tmp_path, "name,factor\nAB,X", ("a_b", "a-b"))


def test_targets_follow_order_of_names(tmp_path):
    matched = match_content(tmp_path, VALID_CSV)
    targets = matched.build_targets(["self_pitying", "odd", "kind"])
    assert targets.factors == ("A", "ES")
    assert targets.keys.tolist() == [[0, -1], [0, 0], [1, 0]]
    assert matched.build_targets(["odd"]) is None


def test_check_lists_unmatched_names(tmp_path):
    assert check_labels_matched(match_content(tmp_path, VALID_CSV)).passed
    check = check_labels_matched(match_content(tmp_path, VALID_CSV, ("kind", "odd", "shy")))
    assert not check.passed
    assert check.message == (
        "Labels without an adapter: 1 (self_pitying). Correct these names in the labels file, or remove their rows. "
        "Adapters without a row: 1 (shy). Add a row for each to the labels file, with an empty factor if it is not a "
        "marker."
    )


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("kind,A,1", "no header row"),
        (VALID_CSV.replace("A,1", "A,yes"), "line 2: the keying of kind is 'yes'"),
        (VALID_CSV.replace("A,1", "A,"), "line 2: the keying of kind is ''"),
        (VALID_CSV + "kind,E,1", "two different labels"),
        (VALID_CSV.replace("keying", "polarity"), "no column named keying"),
        (VALID_CSV.replace(",A,", ",Eval,"), "built-in target"),
        ("adapter,factor\nunknown,A", "no label matches"),
        ('[{"trait": "kind"', "not valid JSON"),
        ("adapter;domain;keying\nkind;A;1", "no column named factor.* adapter, domain, keying.*--label-column"),
        ("Labels\nword,scale\nkind,A", "Columns found on line 2: word, scale"),
        ('[{"word": "kind", "domain": "A"}]', "no key named adapter .* word, domain"),
        ("adapter,lr\nkind,1\nkind,2", "line 3: the lr of kind is '2', but '1' in line 2"),
        ("adapter,lr\nKind,1\nKIND,2", "Kind and KIND both match"),
        ("adapter;steps\nkind;1,200", "'1,200' is ambiguous"),
        pytest.param("adapter" + ",x" * 201 + "\nkind", "201 columns .* at most 200", id="wide"),
        ('adapter,factor,note\nkind,A,"first\nodd,B,\n', "line 2: .*unclosed quote"),
        ('adapter;factor\n"kind;A\n"odd";B\n', "line 2: .*unclosed quote"),
        ('adapter,factor,note\nkind,A,"\nodd,B,"\n', "line 2: .*unclosed quote"),
        ('adapter,factor\nodd,B\n"kind,A', "line 3: .*unclosed quote"),
        ("", "is empty"),
    ],
)
def test_invalid_file_is_rejected(content, expected_message, tmp_path):
    with pytest.raises(InputError, match=expected_message):
        read_markers(tmp_path, content)


@given(
    st.sampled_from(["", VALID_CSV, '[{"name": "kind", "factor": ']),
    st.lists(st.sampled_from(FUZZ_TOKENS), max_size=25),
)
def test_fuzzed_file_is_parsed_or_rejected(prefix, tokens):
    with tempfile.TemporaryDirectory() as directory:
        try:
            markers = read_markers(Path(directory), prefix + "".join(tokens))
        except InputError as error:
            assert "labels.csv" in str(error)
        else:
            assert all(factor and keying in (1, -1) for factor, keying in markers.values())
