"""Control characters in names are escaped on a terminal, and kept in piped data."""

import csv
import io
import json
from contextlib import redirect_stdout

import pytest

from assets_pkg.cli.printing import print_lines, print_rows
from tests.helpers.cli import get_error_message, run_cli
from tests.helpers.zoos import WEIGHTS_FILE, generate_factors, write_adapter

NAME = "a\x1b[2J\n\r\t\x9b\u202eé"
ESCAPED_NAME = r"a\x1b[2J\n\r\t\x9b\u202eé"


def capture_rows(output_format, *, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    with redirect_stdout(stream):
        print_rows([NAME], [[NAME]], output_format)
    return stream.getvalue()


@pytest.mark.parametrize("output_format", ["table", "csv"])
def test_terminal_rows_are_escaped(output_format):
    lines = capture_rows(output_format, is_terminal=True).splitlines()
    assert lines[0] == lines[-1] == ESCAPED_NAME


def test_terminal_json_is_printable_and_equivalent():
    text = capture_rows("json", is_terminal=True)
    assert text.removesuffix("\n").isprintable()
    assert json.loads(text) == [{NAME: NAME}]


def test_piped_rows_keep_the_text():
    assert list(csv.reader(io.StringIO(capture_rows("csv", is_terminal=False)))) == [[NAME], [NAME]]
    assert json.loads(capture_rows("json", is_terminal=False)) == [{NAME: NAME}]


def test_lines_are_escaped(capsys):
    print_lines([NAME, "next"])
    assert capsys.readouterr().out == f"{ESCAPED_NAME}\nnext\n"


def test_warnings_and_errors_are_escaped(tmp_path):
    for name in (NAME, "b"):
        write_adapter(tmp_path / "zoo" / name, generate_factors(0))
    assert f"{ESCAPED_NAME} = b" in run_cli("gram", tmp_path / "zoo", "-o", tmp_path / "gram.npz").stderr
    (tmp_path / "zoo" / NAME / WEIGHTS_FILE).write_bytes(b"")
    assert f"{ESCAPED_NAME}/{WEIGHTS_FILE}" in get_error_message(tmp_path / "zoo", tmp_path)
