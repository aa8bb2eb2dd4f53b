"""Export the page's tables as CSV and LaTeX. They are parsed from the page, so a template is their only definition."""

import csv
import io
import re
from dataclasses import dataclass, field
from html.parser import HTMLParser
from itertools import count

from assets_pkg._utils.escaping import escape_control_characters, escape_formula

MAX_NAME_LENGTH = 80
MAX_TABULAR_ROWS = 45
MAX_UNWRAPPED_LENGTH = 60
# The page writes its own numbers with U+2212, so a user's text that starts with a hyphen does not match.
NUMBER_PATTERN = re.compile(r"−?\d+(\.\d+)?(e[+−-]?\d+)?%?")
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "#%&_"}
    # Braces prevent ligatures, and keep the `\\` of the previous row from reading "[" or "*" as an argument.
    | {character: f"{{{character}}}" for character in "[]*-`'"}
    | {character: rf"\texttt{{\char{ord(character)}}}" for character in '\\{}$~^"'}
    | {"<": "$<$", ">": "$>$", "|": "$|$", "−": "$-$", "±": r"$\pm$", "–": "{--}"}
    | {"Φ": r"$\Phi$", "²": "$^2$", "°": r"$^\circ$"}
)


@dataclass
class Cell:
    """The text of a table cell, and the half-width of its interval, or "" if it has none."""

    text: str = ""
    half_width: str = ""


@dataclass
class Table:
    """A table of the page. `name` is unique and safe as a file name, and the first of `rows` has the headings."""

    name: str
    rows: list[list[Cell]] = field(default_factory=list)

    @property
    def columns(self) -> list[tuple[Cell, ...]]:
        """The cells by column, each starting with its heading."""
        return list(zip(*self.rows, strict=True))

    def format_csv(self) -> str:
        """Return CSV in which no text is a formula. The half-widths of a column's intervals follow it as a column."""
        columns = []
        for heading, *cells in self.columns:
            columns.append([heading.text, *(cell.text for cell in cells)])
            if any(cell.half_width for cell in cells):
                columns.append([f"{heading.text} ±", *(cell.half_width for cell in cells)])
        output = io.StringIO()
        csv.writer(output).writerows(map(_format_csv_value, row) for row in zip(*columns, strict=True))
        return output.getvalue()

    def format_latex(self) -> str:
        """Return a `tabular` environment, or a `longtable` for over MAX_TABULAR_ROWS rows."""
        is_long = len(self.rows) > MAX_TABULAR_ROWS
        environment = "longtable" if is_long else "tabular"
        headings, *rows = (" & ".join(map(_format_latex_cell, row)) + r" \\" for row in self.rows)
        alignments = "".join(_select_alignment(column[1:]) for column in self.columns)
        lines = [rf"\begin{{{environment}}}{{{alignments}}}", r"\hline", headings, r"\hline"]
        if is_long:
            lines = [r"% Requires \usepackage{longtable}.", *lines, r"\endhead"]
        text = "\n".join([*lines, *rows, r"\hline", rf"\end{{{environment}}}", ""])
        if not text.isascii():
            text = f"% Characters outside the Latin script require XeLaTeX or LuaLaTeX, and a font with them.\n{text}"
        return text


class _TableParser(HTMLParser):
    """Closing tags of cells and rows are optional, as in HTML. A `<small>` within a cell holds a half-width."""

    def __init__(self) -> None:
        super().__init__()
        self.tables: list[Table] = []
        self._cell: Cell | None = None
        self._is_half_width = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "table":
            self.tables.append(Table(self._create_unique_name(dict(attrs).get("data-name") or "table")))
        elif tag == "tr":
            self.tables[-1].rows.append([])
        elif tag in ("td", "th"):
            self._cell = Cell()
            self.tables[-1].rows[-1].append(self._cell)
        self._is_half_width = tag == "small"

    def handle_endtag(self, tag: str) -> None:
        if tag in ("td", "th", "table"):
            self._cell = None

    def handle_data(self, data: str) -> None:
        if self._cell and self._is_half_width:
            self._cell.half_width += data.strip().removeprefix("±")
        elif self._cell:
            self._cell.text += data.strip("\n")

    def _create_unique_name(self, title: str) -> str:
        stem = re.sub(r"[^a-z0-9]+", "_", title.lower())[:MAX_NAME_LENGTH].strip("_")
        used_names = {table.name for table in self.tables}
        names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
        return next(name for name in names if name not in used_names)


def parse_tables(page: str) -> list[Table]:
    """Return the tables of a rendered report, in order."""
    parser = _TableParser()
    parser.feed(page)
    return parser.tables


def _format_csv_value(text: str) -> object:
    return text.replace("−", "-") if NUMBER_PATTERN.fullmatch(text) else escape_formula(text)


def _format_latex_cell(cell: Cell) -> str:
    text = f"{cell.text} ± {cell.half_width}" if cell.half_width else cell.text
    return escape_control_characters(text).translate(LATEX_ESCAPES)


def _select_alignment(cells: tuple[Cell, ...]) -> str:
    if all(NUMBER_PATTERN.fullmatch(cell.text) for cell in cells if cell.text):
        return "r"
    return r"p{0.5\linewidth}" if any(len(cell.text) > MAX_UNWRAPPED_LENGTH for cell in cells) else "l"
