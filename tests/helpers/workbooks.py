"""Write minimal .xlsx workbooks, without a dependency on a spreadsheet writer."""

import zipfile
from xml.sax.saxutils import escape

MAIN_NAMESPACE = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
DOCUMENT_NAMESPACE = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"


def format_cell(value):
    if value is None:
        return "<c/>"
    if not isinstance(value, str):
        return f"<c><v>{value}</v></c>"
    if value.startswith("#"):
        return f'<c t="e"><v>{value}</v></c>'
    return f'<c t="inlineStr"><is><t>{escape(value)}</t></is></c>'


def format_relationship(kind, target):
    return (
        '<Relationships xmlns="http://schemas.openxmlformats.org/package/2006/relationships">'
        f'<Relationship Id="rId1" Type="{DOCUMENT_NAMESPACE}/{kind}" Target="{target}"/></Relationships>'
    )


def write_workbook(path, rows):
    """Write one sheet. None is an empty cell, and a string that starts with # is an error value."""
    sheet_data = "".join(f"<row>{''.join(map(format_cell, row))}</row>" for row in rows)
    parts = {
        "_rels/.rels": format_relationship("officeDocument", "xl/workbook.xml"),
        "xl/_rels/workbook.xml.rels": format_relationship("worksheet", "worksheets/sheet1.xml"),
        "xl/workbook.xml": (
            f'<workbook xmlns="{MAIN_NAMESPACE}" xmlns:r="{DOCUMENT_NAMESPACE}">'
            '<sheets><sheet name="Sheet1" sheetId="1" r:id="rId1"/></sheets></workbook>'
        ),
        "xl/worksheets/sheet1.xml": (
            f'<worksheet xmlns="{MAIN_NAMESPACE}"><sheetData>{sheet_data}</sheetData></worksheet>'
        ),
    }
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return path
