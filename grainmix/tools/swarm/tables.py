"""Tables as trackers and spreadsheets export them, read into rows of named cells."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from grainmix.errors import GrainmixError, printable, quote
from grainmix.storage import fs
from grainmix.storage.encoding import as_text

_NOT_FINITE = {"#num!": "nan", "#div/0!": "nan", "diverged": "nan", "∞": "inf"}
_BLANK = {"", "-", "—", "n/a", "#n/a", "na", "none", "null", "undefined"}


class Table(NamedTuple):
    """A file's rows by line number. A row lacks its blank cells."""

    file: str
    rows: dict[int, dict[str, Any]]

    @property
    def columns(self) -> list[str]:
        return list({column: 0 for row in self.rows.values() for column in row})

    def cells(self, column: str) -> list[Any]:
        return [row[column] for row in self.rows.values() if column in row]

    def number(self, line: int, column: str) -> float:
        cell = self.rows[line][column]
        if (value := as_number(cell)) is None:
            raise self.fault(f"{quote(column)} is {quote(cell)}. Give a number, or nothing.", line)
        return value

    def numeric(self) -> list[str]:
        """The columns in which most cells are numbers."""
        is_number = {c: [as_number(x) is not None for x in self.cells(c)] for c in self.columns}
        return [column for column, marks in is_number.items() if 2 * sum(marks) > len(marks)]

    def fault(self, message: str, line: int | None = None) -> GrainmixError:
        return GrainmixError(f"{printable(self.file)}{f', line {line}' * bool(line)}: {message}")


def as_number(cell: Any) -> float | None:
    """A comma is a decimal comma, since shares and losses are small.

    >>> [as_number(cell) for cell in ("2,5", "25 %", "#NUM!", "web")]
    [2.5, 0.25, nan, None]
    """
    text = str(cell).strip().lower()
    try:
        number = float(_NOT_FINITE.get(text, text).removesuffix("%").replace(",", "."))
    except ValueError:
        return None
    return number / 100 if text.endswith("%") else number


def words(column: str) -> list[str]:
    """
    >>> words("eval/WebText_loss")
    ['eval', 'web', 'text', 'loss']
    """
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column).lower())


def read_table(file: str) -> Table:
    """Reads CSV with commas, semicolons or tabs, JSON lines, or a JSON list of objects."""
    table = Table(file, {})
    data = fs.read_bytes(file)
    try:
        text = as_text(data).read().lstrip("\ufeff")
    except UnicodeError:
        raise table.fault("is not UTF-8 or UTF-16 text. Export it as CSV in UTF-8.") from None
    is_json = text.lstrip().startswith(("{", "["))
    for line, cells in (_json_rows if is_json else _csv_rows)(text, table):
        if row := {k: v for k, v in cells.items() if str(v).strip().lower() not in _BLANK}:
            table.rows[line] = row
    if not table.rows:
        raise table.fault("has no rows. Give a header, and a row for each run.")
    return table


def _csv_rows(text: str, table: Table) -> Iterator[tuple[int, dict[str, Any]]]:
    text = re.sub(r"\Asep=.\n", "\n", text)  # Excel's hint
    unquoted = re.sub(r'"[^"]*"', "", text.lstrip("\n").partition("\n")[0])
    reader = csv.reader(io.StringIO(text), delimiter=max(",;\t", key=unquoted.count))
    try:
        header = [cell.strip() for cell in next((row for row in reader if any(row)), [])]
        if twice := [name for k, name in enumerate(header) if name and name in header[:k]]:
            raise table.fault(f"two columns are named {quote(twice[0])}. Rename one.")
        for row in reader:
            if any(row[len(header) :]):
                cause = f"has {len(row)} cells under {len(header)} headings."
                raise table.fault(f"{cause} Put cells with commas in quotes.", reader.line_num)
            yield reader.line_num, {k: v.strip() for k, v in zip(header, row, strict=False)}
    except csv.Error as error:
        raise table.fault(f"{error}. Export the table as CSV again.", reader.line_num) from None


def _json_rows(text: str, table: Table) -> Iterator[tuple[int, dict[str, Any]]]:
    is_list = text.lstrip().startswith("[")
    for line, part in enumerate([text] if is_list else text.split("\n"), 1):
        try:
            value = json.loads(part.strip() or "{}")
        except (ValueError, RecursionError) as error:
            cause = f"is not JSON ({error}). Correct or delete it."
            raise table.fault(cause, None if is_list else line) from None
        for number, row in enumerate(value, 1) if is_list else [(line, value)]:
            if not isinstance(row, Mapping):
                raise table.fault("holds no object. Give an object for each run.", number)
            yield number, dict(_flat(row))


def _flat(row: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in row.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value
