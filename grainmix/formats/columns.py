"""From Arrow's columns to records, for the formats that PyArrow decodes."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from grainmix.errors import printable, quote
from grainmix.formats.chunk import Chunk, Int64s
from grainmix.formats.file import COPY_AGAIN
from grainmix.formats.records import BadRecord, JsonObject
from grainmix.limits import MAX_RECORD_BYTES
from grainmix.storage.faults import Corrupt

Names = tuple[str, ...] | None
"""Some columns of a file, or None for all."""


class _RowWithJson(dict[str, Any]):
    """A stored row in which some cells hold Arrow's JSON type, still as text."""

    json_types: dict[str, Any]
    """The Arrow type of each column that has JSON at some depth."""


def parse(row: Any) -> Any:
    """A stored row's value, in which cells of Arrow's JSON type are decoded."""
    if type(row) is not _RowWithJson:
        return row
    value = dict(row)
    for name, kind in row.json_types.items():
        try:
            value[name] = _decoded(row[name], kind)
        except (ValueError, TypeError, RecursionError) as error:
            raise BadRecord(
                f"field {quote(name)} has the JSON type and is not valid JSON "
                f"({printable(error)}). Mend or remove the record."
            ) from None
    return value


@contextmanager
def damage_as(kind: type[Exception], what: str) -> Iterator[None]:
    """PyArrow reports some damage as an `OSError`, which unlike the storage's has no number."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError, EOFError, StopIteration) as error:
        if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
            raise
        raise kind(f"{what} ({printable(error)}). {COPY_AGAIN}") from error


def present(columns: Sequence[str] | None, schema: Mapping[str, Any]) -> Names:
    """Those of `columns` that a file has. Without the first, all, so that an error lists them."""
    if not columns or columns[0] not in schema:
        return None
    return tuple(name for name in dict.fromkeys(columns) if name in schema)


def ids_column(columns: Sequence[str] | None, schema: Mapping[str, Any]) -> str | None:
    """The first of `columns`, if the file has none of the others and it holds lists of integers."""
    names = present(columns, schema)
    if not names or len(names) > 1:
        return None
    kind, lists = schema[names[0]], (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
    return names[0] if isinstance(kind, lists) and pa.types.is_integer(kind.value_type) else None


def read_batches(parts: Sequence[tuple[Any, Int64s]], columns: Sequence[str] | None) -> Chunk:
    """Some rows of each of some record batches, as ids if `columns` allow it, else as dicts."""
    schema = {field.name: field.type for field in parts[0][0].schema}
    if name := ids_column(columns, schema):
        taken = pa.concat_arrays([batch.column(name).take(rows) for batch, rows in parts])
        if flat := flat_ids(taken):
            stops = flat[1].cumsum(dtype=np.int64)
            return Chunk(stops - flat[1], stops, flat[0])
    names = present(columns, schema)
    return Chunk.of_values([row for batch, rows in parts for row in rows_of(batch, rows, names)])


def rows_of(batch: Any, indices: Int64s, names: Names) -> list[dict[str, Any]]:
    """Rows of a record batch as dicts. Only a column that is named is held to the size limit."""
    every = zip(batch.schema.names, batch.columns, strict=True)
    columns = {name: column for name, column in every if names is None or name in names}
    rows: list[Any] = [{n: _value(c[k]) for n, c in columns.items()} for k in indices.tolist()]
    if names and any(_size(value) > MAX_RECORD_BYTES for row in rows for value in row.values()):
        limit = f"the limit of {MAX_RECORD_BYTES >> 20} MB"
        raise Corrupt(f"it is over {limit} for a record. Split it into several.")
    if json_types := {name: c.type for name, c in columns.items() if _has_json(c.type)}:
        rows = list(map(_RowWithJson, rows))
        for row in rows:
            row.json_types = json_types
    return rows


def flat_ids(column: Any) -> tuple[Any, Int64s] | None:
    """The ids of all rows as int32, and their lengths. None if a row has to be refused."""
    values = column.flatten()
    if column.null_count or values.null_count:
        return None
    ids, lengths = values.to_numpy(), column.value_lengths().to_numpy()
    narrow = ids.astype(np.int32, copy=False)
    fits = np.can_cast(ids.dtype, np.int32) or (narrow == ids).all()
    return (narrow, lengths) if fits and lengths.max() <= MAX_RECORD_BYTES // ids.itemsize else None


def _value(cell: Any) -> Any:
    """A cell as a Python value. Lists of numbers become arrays, with no object for each number.

    What Python cannot hold spoils no row: text that is not UTF-8 comes as bytes, and anything else,
    such as a date in the year 10,000, as PyArrow's scalar.
    """
    if isinstance(cell, pa.ListScalar) and (items := cell.values) is not None:
        kind, types = items.type, pa.types
        numbers = types.is_integer(kind) or types.is_boolean(kind) or types.is_floating(kind)
        if numbers and not items.null_count:
            return items.to_numpy(zero_copy_only=False, writable=True)
    elif isinstance(cell, pa.TimestampScalar) and cell.type.unit == "ns":
        cell = cell.cast(pa.timestamp("us", cell.type.tz), safe=False)  # all that datetime holds
    try:
        return cell.as_py()
    except (ValueError, OverflowError, KeyError):
        if isinstance(cell, pa.StructScalar) and len(set(cell.type.names)) < cell.type.num_fields:
            return {name: _value(cell[k]) for k, name in enumerate(cell.type.names)}
        return cell.as_buffer().to_pybytes() if isinstance(cell, pa.StringScalar) else cell


def _has_json(kind: Any) -> bool:
    inner = (kind.field(k).type for k in range(kind.num_fields) if not pa.types.is_union(kind))
    return isinstance(kind, pa.JsonType) or any(map(_has_json, inner))


def _decoded(value: Any, kind: Any) -> Any:
    """`value`, which has the Arrow type `kind`, with the JSON text in it decoded."""
    if value is None or isinstance(value, pa.Scalar) or not _has_json(kind):
        return value
    if isinstance(kind, pa.JsonType):
        return json.loads(value, object_pairs_hook=JsonObject)
    if isinstance(kind, pa.StructType):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    if isinstance(kind, pa.MapType):
        return [(key, _decoded(item, kind.item_type)) for key, item in value]
    if isinstance(kind, pa.RunEndEncodedType):
        return _decoded(value, kind.value_type)
    return [_decoded(item, kind.value_type) for item in value]


def _size(value: Any) -> int:
    return len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 0)
