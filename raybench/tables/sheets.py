"""Finds the sheet of an Excel or OpenDocument workbook that holds a table."""

import csv
import io
import re
import zipfile
from typing import Any

from raybench.errors import InputError, suggest
from raybench.tables.files import check_size
from raybench.tables.table import check_shape, folded

_ZIP = b"PK\x03\x04"
WORKBOOK_STARTS = (_ZIP, b"\xd0\xcf\x11\xe0")


def file_and_sheet(name: str) -> tuple[str, str | None]:
    """Split a path such as `book.xlsx#Results`. The sheet is None if the path names none."""
    found = re.fullmatch(r"(.*\.(?:xls[xmb]?|ods))#(.+)", name, re.IGNORECASE)
    return (found[1], found[2]) if found else (name, None)


def sheet_as_text(content: bytes, name: str, most_bytes: int) -> str:
    """Write a workbook's table as TSV, since a sheet has the same titles and remarks as a text file."""
    import python_calamine as calamine

    file, wanted = file_and_sheet(name)
    try:
        if content.startswith(_ZIP):
            sizes = (member.file_size for member in zipfile.ZipFile(io.BytesIO(content)).infolist())
            check_size(sum(sizes), most_bytes, f"{file}, unpacked,")
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
        names = [title for title in book.sheet_names if not wanted or folded(title) == folded(wanted)]
        sheets = [book.get_sheet_by_name(title, load_merged_cells=False) for title in names]
    except (calamine.CalamineError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{file} is an archive, or a spreadsheet that cannot be read: {error}.",
            "Unpack it, or save the sheet as CSV.",
        ) from None
    if not sheets:
        raise InputError(f"{file} has no sheet {wanted!r}.", suggest(wanted or "", book.sheet_names))
    sheets = [sheet for sheet in sheets if min(sheet.height, sheet.width) > 1] or sheets[:1]
    if len(sheets) > 1:
        raise InputError(
            f"{file} has a table on each of the sheets {', '.join(repr(sheet.name) for sheet in sheets)}.",
            f"Name one, as in '{file}#{sheets[0].name}'.",
        )
    check_shape(sheets[0].total_height, sheets[0].total_width, name, None)
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(
        map(_sheet_cell, row) for row in sheets[0].to_python(skip_empty_area=False, preserve_errors=True)
    )
    return text.getvalue()


def _sheet_cell(cell: Any) -> Any:
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e15:
        return int(cell)
    return getattr(cell, "value", cell)  # An error, such as #DIV/0!, has a `value`.
