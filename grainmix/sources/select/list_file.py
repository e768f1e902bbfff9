"""The text of an exclusion list, as editors, spreadsheets and pandas save it."""

import csv
import itertools
import json
import re
import unicodedata
from collections.abc import Iterator
from typing import IO

from grainmix.errors import GrainmixError, printable, quote
from grainmix.storage.datafile import DataFile
from grainmix.storage.encoding import as_text

PADDING = "\"'“”‘’,;\ufeff\u200b" + "".join(filter(str.isspace, map(chr, range(0x3001))))
"""What tools put around a value. It counts neither in an entry nor in a record's key."""

_MAX_LINE = 1 << 16
_TITLE_LINES = 8
_JSON = re.compile(r'\[\s*($|["\]{]|-?\d+\s*(,|\]$))|\{\s*($|")')
_ROUNDED = re.compile(r"-?\d([.,]\d+)?[eE]\+\d+")


def normalised(text: str) -> str:
    """The form in which an entry and a record's key are compared."""
    return unicodedata.normalize("NFC", text.strip(PADDING) or text.strip())


def line_of(entry: str, path: str) -> str:
    """The line that reads back as `entry`. In a CSV file, no spreadsheet takes it for a formula."""
    entry = normalised(entry)
    if path.lower().endswith((".csv", ".tsv")) and entry[0] in "=+-@":
        entry = f"'{entry}"
    if entry.isprintable() and entry[0] not in "[{" and not re.search('[,;"]', entry):
        return f"{entry}\n"
    parts = (json.dumps(part, ensure_ascii=not part.isprintable()) for part in entry.split('"'))
    return '"{}"\n'.format(r"\u0022".join(part[1:-1] for part in parts))


def read_entries(path: str, column: str) -> Iterator[tuple[int, str]]:
    """Each entry of a file, after its line's number. Of a table, the entries are one `column`."""
    with open_list(path).unpacked() as stream:
        try:
            for number, cell in _cells(path, _lines(path, as_text(stream)), column):
                if "+" in cell and _ROUNDED.fullmatch(normalised(cell)):
                    raise GrainmixError(
                        f"{printable(path)}, line {number:,}: {quote(cell.strip())} is a number "
                        "that lost digits when it was saved. Save the list again, with the column "
                        "as text."
                    )
                if cell.strip(",; \t\n"):
                    yield number, normalised(cell)
        except UnicodeError:
            raise _unreadable(path, 'is not UTF-8 or UTF-16 (in Excel, "CSV UTF-8")') from None
        except csv.Error as error:
            raise _unreadable(path, f"is a damaged table ({error})") from None


def open_list(path: str) -> DataFile:
    file = DataFile(path)
    file.may_stall = True  # not mapped, as truncating a mapped file would cause a SIGBUS
    return file


def _lines(path: str, text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(_MAX_LINE), ""), 1):
        if number == 1 and _JSON.match(line.strip()):
            raise _unreadable(path, "holds JSON")
        if number == 1 and line.startswith(r"{\rtf"):
            raise _unreadable(path, "holds rich text")
        if len(line) == _MAX_LINE or "\0" in line:
            cause = f"has no text of under {_MAX_LINE:,} characters on line {number:,}"
            raise _unreadable(path, cause)
        yield line


def _cells(path: str, lines: Iterator[str], column: str) -> Iterator[tuple[int, str]]:
    """Whole lines, unless a header among the first lines shows that the file is a table."""
    first: list[str] = []
    for line in itertools.islice(lines, _TITLE_LINES):
        if header := _header(line, column, is_first=not first):
            delimiter, at = header
            rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
            for row in rows:
                if len(row) == 1 or len(row) > at:  # a lone cell was appended, perhaps by `trace`
                    cell = row[at] if len(row) > 1 else _unquoted(f'"{row[0]}"')
                    yield len(first) + 1 + rows.line_num, cell
            return
        first.append(line)
    if first and "\t" in first[0].strip() and not first[0].startswith("#"):
        raise GrainmixError(
            f"{printable(path)} is a table of several columns, and none has the header "
            f"{quote(column)}. Give the right column that header, or save only that column."
        )
    yield from enumerate(map(_unquoted, itertools.chain(first, lines)), 1)


def _header(line: str, column: str, is_first: bool) -> tuple[str, int] | None:
    """The delimiter and the place of `column`, if the line is the header of a table."""
    for delimiter in "\t;,|":
        (cells,) = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        names = [cell.strip(PADDING).casefold() for cell in cells]
        for name in (column.casefold(), column.casefold().rpartition(".")[2]):
            if len(names) > 1 and name in names:
                return delimiter, names.index(name)
        if is_first and len(names) == 2 and names[1] and not names[0]:
            return delimiter, 1  # pandas writes its index first, with no name
    return None


def _unquoted(line: str) -> str:
    """A line without the quotes and escapes that jq and CSV writers add."""
    bare = line.strip().lstrip("\ufeff").rstrip(",; \t")
    if not (bare.startswith('"') and bare.endswith('"')):
        return line
    try:
        return str(json.loads(bare))
    except ValueError:
        return bare[1:-1].replace('""', '"')


def _unreadable(path: str, cause: str) -> GrainmixError:
    return GrainmixError(f"{printable(path)} {cause}. Save it as text, with one entry a line.")
