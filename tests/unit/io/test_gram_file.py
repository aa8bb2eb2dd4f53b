import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from assets_pkg._utils.checks import CheckResult
from assets_pkg.analysis.gram import Gram
from assets_pkg.api.gram import compute_gram
from assets_pkg.errors import InputError, ValidationError
from assets_pkg.io.gram_file import is_gram_file, parse_gram_file, read_gram_file, validate_gram, write_gram_file
from assets_pkg.io.validation import HEADER_CHECKS
from tests.helpers.workbooks import write_workbook

VALID_CSV = ",a,b-c,d\na,2.5,0.5,-0.25\nb-c,0.5,1.5,0.125\nd,-0.25,0.125,1\n"
MATRIX = np.array([[2.5, 0.5, -0.25], [0.5, 1.5, 0.125], [-0.25, 0.125, 1]])
# (position, number of characters to replace, replacement)
TEXT_EDITS = st.tuples(st.integers(0, len(VALID_CSV)), st.integers(0, 9), st.sampled_from(["", "1e999", *',;\n"a0- ']))


def read_table(directory, text):
    path = directory / "gram.csv"
    path.write_bytes(text.encode())
    return read_gram_file(path)


def format_table(names, matrix, decimals):
    lines = [",".join(["", *names])]
    for name, row in zip(names, matrix, strict=True):
        lines.append(",".join([name, *(f"{value:.{decimals}f}" for value in row)]))
    return "\n".join(lines)


@pytest.mark.parametrize(
    "text",
    [
        VALID_CSV,
        "trait" + VALID_CSV,
        VALID_CSV[1:],
        VALID_CSV.replace(",", "\t"),
        VALID_CSV.replace(",", ";").replace(".", ","),
        "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
        "Gram of run 3,,,\n,,,\n" + VALID_CSV.replace("\n", "\n\n"),
        VALID_CSV.replace(",a,b-c,d", '"","a","b.c","d"'),
        VALID_CSV.replace("0.125", "1.25E-01"),
        ",d,a,b-c\na,-0.25,2.5,0.5\nb-c,0.125,0.5,1.5\nd,1,-0.25,0.125",
        "a,b-c,d\n2.5,0.5,-0.25\n0.5,1.5,0.125\n-0.25,0.125,1",
        "# a,b-c,d\n2.5,0.5,-0.25\n0.5,1.5,0.125\n-0.25,0.125,1",
        VALID_CSV.partition("\n")[2],
        "Gram of run 3\n" + VALID_CSV.partition("\n")[2] + "Note: n = 3, exact",
        VALID_CSV.replace(",a,b-c,d", ",1,2,3"),
        ",a,b-c,d\na,2.5,,\nb-c,0.5,1.5,\nd,-0.25,0.125,1",
        ",a,b-c,d\na,2.5,-,-\nb-c,0.5,1.5,-\nd,-0.25,0.125,1",
        "a b-c d\na 2.5 . .\nb-c 0.5 1.5 .\nd -0.25 0.125 1",
        "a b-c d\na 2.5 NA NA\nb-c 0.5 1.5 NA\nd -0.25 0.125 1",
        ";a;b-c;d\na;2,5;0,5;-0,25\nb-c;;1,5;0,125\nd;;;1",
        "a,2.5\nb-c,0.5,1.5\nd,-0.25,0.125,1",
        "a,b-c,d\n2.5,,\n0.5,1.5,\n-0.25,0.125,1",
        "a,b-c,d\n2.5,0.5,-0.25\nnan,1.5,0.125\nnan,nan,1",
    ],
)
def test_dialects_give_same_gram(text, tmp_path):
    gram = read_table(tmp_path, text)
    assert gram.names == ("a", "b-c", "d")
    assert np.array_equal(gram.matrix, MATRIX)


def test_numeric_names_are_accepted(tmp_path):
    gram = read_table(tmp_path, format_table(["10", "20", "30"], MATRIX, 3))
    assert gram.names == ("10", "20", "30")
    assert np.array_equal(gram.matrix, MATRIX)


@pytest.mark.parametrize("delimiter", [",", " ", "\t", ";", ", "])
@pytest.mark.parametrize("number_format", ["%.18e", "%.3f", "%+10.4f", "%g", "%d"])
@pytest.mark.parametrize("header", ["", "Gram"])
def test_matrix_without_names_is_rejected(delimiter, number_format, header, tmp_path):
    np.savetxt(tmp_path / "gram.csv", 8 * MATRIX, number_format, delimiter, header=header)
    with pytest.raises(InputError, match="has no names"):
        read_gram_file(tmp_path / "gram.csv")


@pytest.mark.parametrize(
    "text",
    [
        ',a,b\na,"15,200",0.5\nb,0.5,"1,250,000"',
        "\ta\tb\na\t15,200.00\t0.50\nb\t0.50\t1,250,000.00",
        ";a;b\na;15.200;0,5\nb;0,5;1.250.000",
        ";a;b\na;15 200;0,5\nb;0,5;1\u202f250\u202f000",
    ],
)
def test_thousands_separators_are_read(text, tmp_path):
    assert read_table(tmp_path, text).matrix.tolist() == [[15200, 0.5], [0.5, 1250000]]


def test_decimal_comma_is_decided_by_any_cell(tmp_path):
    assert read_table(tmp_path, ";a;b\na;15,200;0,500\nb;0,500;1,000").matrix.tolist() == [[15.2, 0.5], [0.5, 1]]


def build_correlations(size):
    return np.corrcoef(np.random.default_rng(0).standard_normal((size, 50)))


def read_rounded(directory, matrix, decimals):
    return read_table(directory, format_table([f"n{index}" for index in range(len(matrix))], matrix, decimals))


@pytest.mark.parametrize(
    ("size", "scale", "decimals"), [(30, 5e-4, 4), (6, 5e-4, 4), (30, 0.05, 2), (12, 0.03, 2), (30, 1, 1)]
)
def test_coarsely_rounded_matrix_is_rejected(size, scale, decimals, tmp_path):
    with pytest.raises(InputError, match=f"rounded too coarsely: its entries have {decimals} decimal"):
        read_rounded(tmp_path, scale * build_correlations(size), decimals)


@pytest.mark.parametrize(
    ("matrix", "decimals"),
    [
        (build_correlations(30), 2),
        (0.2 * build_correlations(20), 2),
        (5e-4 * build_correlations(30), 7),
        (np.array([[1, 0.5, 0.3], [0.5, 1, 0.4], [0.3, 0.4, 1]]), 1),
        (np.array([[2, 1], [1, 2]]), 0),
        (0.5 * np.eye(30) + 0.3 + 0.2 * np.kron(np.eye(3), np.ones((10, 10))), 1),
    ],
)
def test_precise_or_typed_matrix_is_accepted(matrix, decimals, tmp_path):
    assert np.allclose(read_rounded(tmp_path, matrix, decimals).matrix, matrix.round(decimals), rtol=1e-12, atol=0)


def test_one_significant_digit_is_rejected(tmp_path):
    matrix = np.vectorize(lambda value: float(f"{value:.0e}"))(build_correlations(30))
    with pytest.raises(InputError, match="1 significant digit"):
        read_rounded(tmp_path, matrix, 12)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_encodings_give_same_gram(encoding, tmp_path):
    (tmp_path / "gram.csv").write_text(VALID_CSV.replace("b-c", "naïve"), encoding)
    gram = read_gram_file(tmp_path / "gram.csv")
    assert gram.names == ("a", "naïve", "d")
    assert np.array_equal(gram.matrix, MATRIX)


def test_workbook_is_read(tmp_path):
    rows = [["Gram"], [None, None, "a", 10, "d"], [None, "a", 2.5], [None, 10, 0.5, 1.5], [None, "d", -0.25, 0.125, 1]]
    path = write_workbook(tmp_path / "gram.xlsx", rows)
    assert is_gram_file(str(path))
    gram = read_gram_file(path)
    assert gram.names == ("a", "10", "d")
    assert np.array_equal(gram.matrix, MATRIX)


def test_invalid_workbook_is_rejected(tmp_path):
    path = write_workbook(tmp_path / "gram.xlsx", [[None, "a", "b"], ["a", 1, "#DIV/0!"], ["b", 0.5, 1]])
    with pytest.raises(InputError, match="line 2: '#DIV/0!' is not a number"):
        read_gram_file(path)
    path.write_text(VALID_CSV)
    with pytest.raises(InputError, match="cannot be read as a workbook"):
        read_gram_file(path)


def test_source_checks_are_kept_and_repeated(tmp_path, caplog):
    checks = (CheckResult("comparable", True, "Agree."), CheckResult("shared_initialisation", False, "Two seeds."))
    write_gram_file(tmp_path / "first.npz", Gram(("a", "b", "c"), MATRIX, source_checks=checks))
    compute_gram(tmp_path / "first.npz", output_path=tmp_path / "second.npz")
    assert caplog.messages == ["Two seeds."]
    assert read_gram_file(tmp_path / "second.npz").source_checks == checks


def test_computed_gram_has_header_checks(zoo):
    assert [check.name for check in compute_gram(zoo.directory).source_checks] == ["comparable", *HEADER_CHECKS]


def test_older_archive_has_no_source_checks(tmp_path):
    np.savez(tmp_path / "gram.npz", G=MATRIX, names=["a", "b", "c"])
    assert read_gram_file(tmp_path / "gram.npz").source_checks == ()


def test_rounded_singular_matrix_is_accepted(tmp_path):
    vectors = np.random.default_rng(0).standard_normal((40, 3))
    text = format_table([f"n{index}" for index in range(40)], np.corrcoef(vectors), 2)
    assert read_table(tmp_path, text).precision == 0.005


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (",a,b,c\na,1,0.9,0.9\nb,0.9,1,-0.9\nc,0.9,-0.9,1", "min_eigenvalue=-0.8"),
        (VALID_CSV.replace("b-c,0.5", "b-c,0.7"), r"not symmetric .*=0\.5, .*=0\.7"),
        (VALID_CSV.replace("1.5", "n/a"), "line 3: 'n/a'"),
        (VALID_CSV.replace("1.5", "nan"), "not finite .*=nan"),
        (VALID_CSV.replace("\nd,", "\ne,"), "names differ"),
        (VALID_CSV.rpartition("d,")[0], "not square"),
        ("", "no table"),
        ("x,1,2\n1\n2", "not square"),
        (",a,b,c\na,1\nb,0.5,1", "not square"),
        (",a,b\na,1,0.5\nb,0.5,1\nc,0.1,0.2", "not square"),
        (",a,b,c\na\nb,0.5\nc,0.3,0.6", "line 2: .*diagonal appears to be missing"),
        ("a\nb,0.5\nc,0.3,0.6", "line 1: .*diagonal appears to be missing"),
        (VALID_CSV.replace("1.5", ""), "line 3: .*diagonal entry is missing"),
        (VALID_CSV.replace("2.5,0.5", "2.5,"), "line 2: .*value 2 is missing"),
        (',a,b\na,"15,200",800\nb,800,"9,100"', "line 2: '15,200' is ambiguous"),
        (";a;b\na;15.200;8\nb;8;9.100", "line 2: '15.200' is ambiguous"),
        (";a;b\na;1,5;0.25\nb;0,25;1,5", "line 2: '0.25' does not use the decimal mark ','"),
        (VALID_CSV.replace("\nb-c", '\n"b-c'), "line 3: .*unclosed quote"),
        (
            ",,a,b\na,Pearson Correlation,1,.5**\n,Sig. (2-tailed),,.001\n,N,90,90\n"
            "b,Pearson Correlation,.5**,1\n,Sig. (2-tailed),.001,\n,N,90,90",
            "SPSS output",
        ),
        ("Variable,1,2,3\n1. a,1\n2. b,.52**,1\n3. c,.10,.31*,1", "significance stars"),
        ("Variable,M,SD,1,2\n1. a,3.1,0.9,1\n2. b,2.2,1.1,.52,1", "means and standard deviations"),
        ("Variable,1,2,3\n1. a,—\n2. b,.52,—\n3. c,.10,.31,—", "dashes"),
        ("    a   b\na 1.0 0.5\nb 0.5 1.0\nc 0.1 0.2\n    c\na 0.1\nb 0.2\nc 1.0", "R console"),
    ],
)
def test_invalid_table_is_rejected(text, expected_message, tmp_path):
    with pytest.raises(InputError, match=expected_message):
        read_table(tmp_path, text)


@pytest.mark.parametrize(
    ("arrays", "expected_message"),
    [
        ({"G": MATRIX, "names": np.array(["a", "b", "c"], object)}, "pickled"),
        ({"gram": MATRIX}, r"^\S+ contains gram; expected the arrays G and names"),
        ({"G": MATRIX, "names": ["a", "b"]}, "must be square"),
        ({"G": MATRIX, "names": ["a", "b", "a"]}, "repeated"),
        ({"G": MATRIX, "names": ["a", "b", "c"], "check_names": ["comparable"]}, "expected equal lengths"),
    ],
)
def test_invalid_archive_is_rejected(arrays, expected_message, tmp_path):
    np.savez(tmp_path / "gram.npz", **arrays)
    with pytest.raises(InputError, match=expected_message):
        read_gram_file(tmp_path / "gram.npz")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("index", "value", "check_name"),
    [
        ((0, 0), np.nan, "finite"),
        ((0, 0), np.inf, "finite"),
        ((0, 1), -np.inf, "finite"),
        ((0, 1), 0.7, "symmetric"),
        ((2, 2), -1, "positive_semidefinite"),
    ],
)
def test_parsing_does_not_validate(index, value, check_name, tmp_path):
    matrix = MATRIX.copy()
    matrix[index] = value
    np.savez(tmp_path / "gram.npz", G=matrix, names=["a", "b", "c"])
    gram = parse_gram_file(tmp_path / "gram.npz")
    assert np.array_equal(gram.matrix, matrix, equal_nan=True)
    with pytest.raises(ValidationError, match="Invalid Gram matrix in my_source: not ") as error_info:
        validate_gram(gram, "my_source")
    assert error_info.value.check_name == check_name


@given(st.lists(TEXT_EDITS, max_size=4))
def test_fuzzed_table_is_parsed_or_rejected(edits):
    text = VALID_CSV
    for position, length, replacement in edits:
        text = text[:position] + replacement + text[position + length :]
    with tempfile.TemporaryDirectory() as directory:
        try:
            gram = read_table(Path(directory), text)
        except InputError as error:
            assert "gram.csv" in str(error)
        else:
            assert gram.matrix.shape == (len(set(gram.names)),) * 2
            assert np.isfinite(gram.matrix).all()
