"""The export of the page's tables as CSV and LaTeX."""

import csv
import html
import io
import shutil
import subprocess

import pytest

from assets_pkg.report.tables import parse_tables

NAMES = ["=1+1", "-1", "@x", r"\input{/x} 5% & $a_b^c$ #1 ~", "[x]", "*y", 'a,"b"--<c>|', "Wärme"]


def create_table(names):
    rows = "".join(f"<tr><td>{html.escape(name)}\n<td>−0.25\n<small>±0.01</small>\n" for name in names)
    [table] = parse_tables(f'<table data-name="t"><thead><tr><th>Adapter</th><th>Φ</th></tr></thead>{rows}</table>')
    return table


def test_csv_has_numbers_and_no_formula():
    headings, *rows = csv.reader(io.StringIO(create_table(NAMES).format_csv()))
    assert headings == ["Adapter", "Φ", "Φ ±"]
    assert rows == [[name, "-0.25", "0.01"] for name in ["'=1+1", "'-1", "'@x", *NAMES[3:]]]


def test_latex_escapes_text():
    assert create_table(["a_b & 5%", "[\\x]"]).format_latex().splitlines() == [
        r"\begin{tabular}{lr}",
        r"\hline",
        r"Adapter & $\Phi$ \\",
        r"\hline",
        r"a\_b \& 5\% & $-$0.25 $\pm$ 0.01 \\",
        r"{[}\texttt{\char92}x{]} & $-$0.25 $\pm$ 0.01 \\",
        r"\hline",
        r"\end{tabular}",
    ]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="requires pdflatex")
def test_latex_compiles(tmp_path):
    body = create_table(NAMES).format_latex() + create_table(NAMES * 10).format_latex()
    preamble = r"\documentclass{article}\usepackage{longtable}\begin{document}"
    (tmp_path / "tables.tex").write_text(f"{preamble}\n{body}\\end{{document}}")
    subprocess.run(["pdflatex", "-halt-on-error", "tables.tex"], cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)


def test_file_names_are_safe_and_distinct():
    page = "".join(f'<table data-name="{name}"></table>' for name in ("run_../A", "run_a", "run_形"))
    assert [table.name for table in parse_tables(page)] == ["run_a", "run_a_2", "run"]
