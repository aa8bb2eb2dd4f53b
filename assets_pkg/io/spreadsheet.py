"""Read the rows of an Excel or OpenDocument workbook."""

import io
from pathlib import Path

from assets_pkg.errors import InputError
from assets_pkg.io.delimited_text import Row, build_rows, read_bytes

SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")


def is_spreadsheet(path: Path) -> bool:
    """Return whether `path` has the suffix of a workbook."""
    return path.suffix.lower() in SPREADSHEET_SUFFIXES


def read_spreadsheet_rows(path: Path, max_bytes: int) -> list[Row]:
    """Return the non-blank rows of the first visible sheet that has any, with the stored values and not their formats.

    Raises:
        InputError: The file is unreadable, larger than `max_bytes`, or not a workbook.
    """
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(read_bytes(path, max_bytes)))
        for sheet in workbook.sheets_metadata:
            if sheet.typ != SheetTypeEnum.WorkSheet or sheet.visible != SheetVisibleEnum.Visible:
                continue
            worksheet = workbook.get_sheet_by_name(sheet.name, load_merged_cells=False)
            values = worksheet.to_python(skip_empty_area=False, preserve_errors=True)
            if rows := list(build_rows(enumerate(([_format_cell(value) for value in row] for row in values), 1))):
                return rows
    except CalamineError as error:
        raise InputError(f"{path} cannot be read as a workbook ({error}). Save it again as .xlsx or .csv.") from None
    return []


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        # Workbooks store integers as floats, and the name 100 must not become "100.0".
        return str(value).removesuffix(".0")
    # A `CellError` holds its text, such as "#DIV/0!", in the attribute `value`.
    return str(getattr(value, "value", value))
