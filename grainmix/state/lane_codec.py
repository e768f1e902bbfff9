"""One lane of a state as plain JSON data, and back."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from grainmix.errors import GrainmixError, printable
from grainmix.state.model import ENDLESS, Counts, LaneState, Pending, Run
from grainmix.state.table import CursorTable

REMEDY = "Restore an earlier checkpoint, and pass states on unedited."

_MAX_CREDIT = 1 << 36
_Natural = Annotated[int, Field(ge=0, lt=ENDLESS)]
_NATURALS = TypeAdapter(list[_Natural])
_TRIPLES = TypeAdapter(list[tuple[tuple[_Natural, _Natural, _Natural], ...]])
_CURSOR: dict[str, tuple[Any, TypeAdapter[Any]]] = {
    "next": (None, _NATURALS),
    "pieces": ((), _TRIPLES),
    "strides": ((), _TRIPLES),
    "credit": (0, TypeAdapter(list[Annotated[int, Field(gt=-ENDLESS, lt=ENDLESS)]])),
    "needs": (0, _NATURALS),
    "stream": ("", TypeAdapter(list[str])),
    "bad_pass": (0, _NATURALS),
    "bad_in_pass": (0, _NATURALS),
}
"""For each key of a cursor but its counts: the default, and the check of a column of values."""
_LANE: dict[str, TypeAdapter[Any]] = {
    "step": TypeAdapter(_Natural),
    "picks": TypeAdapter(Annotated[tuple[_Natural, ...], Field(min_length=1)]),
    "pending": TypeAdapter(tuple[tuple[str, _Natural, _Natural, _Natural], ...]),
    "ended": TypeAdapter(bool),
    "turn": TypeAdapter(Annotated[int, Field(ge=0, le=1 << 16)]),
    "places": TypeAdapter(tuple[tuple[_Natural, _Natural, _Natural, _Natural], ...]),
}


def dump_lane(number: int, lane: LaneState, digest: str) -> dict[str, Any]:
    cursors: dict[str, dict[str, Any]] = {}
    for name, cursor in lane.cursors.items():
        cursors[name] = {
            "next": cursor.next,
            "pieces": list(map(list, cursor.pieces)),
            "strides": list(map(list, cursor.strides)),
            "credit": cursor.credit,
            "counts": cursor.counts.nonzero(),
        }
        if any(rare := cursor[5:]):
            cursors[name] |= {k: v for k, v in zip(cursor._fields[5:], rare, strict=True) if v}
    return {
        "lane": number,
        "step": lane.step,
        "digest": digest,
        "ended": lane.ended,
        "picks": list(lane.picks),
        "turn": lane.turn,
        "places": list(map(list, lane.places)),
        "pending": list(map(list, lane.pending)),
        "cursors": cursors,
    }


def load_lane(data: Any, run: Run, origin: str) -> tuple[int, LaneState]:
    """One dumped lane and its number, checked against the run that it should belong to."""
    if not isinstance(data, Mapping):
        raise GrainmixError(f"{origin} is damaged: a lane is not an object. {REMEDY}")
    number = data.get("lane")
    if not isinstance(number, int) or not 0 <= number < run.settings.lanes:
        raise GrainmixError(f"{origin}: lane {printable(number)} is not of this run. {REMEDY}")
    if data.get("digest") != run.digest:
        raise GrainmixError(
            f"{origin}: lane {number} belongs to another run or mixture (its digest is "
            f"{printable(data.get('digest'))}, not {run.digest}). {REMEDY}"
        )
    try:
        defaults = LaneState._field_defaults
        fields = {k: _checked(check, data.get(k, defaults.get(k)), k) for k, check in _LANE.items()}
        if not _is_sound(fields["pending"], fields["places"], run):
            raise _Damage("pending: a piece does not fit a row, or is of no source of the run")
        return number, LaneState(cursors=_load_cursors(data.get("cursors"), run), **fields)
    except _Damage as damage:
        raise GrainmixError(f"{origin}: lane {number} is damaged at {damage}. {REMEDY}") from None


def at_step(lane: LaneState, number: int, run: Run, step: Any, origin: str) -> LaneState:
    """A loaded lane at the `step` of the state that holds it."""
    if not run.settings.is_in_step:
        return lane
    if lane.ended and isinstance(step, int) and lane.step < step:
        return lane._replace(step=step)
    if lane.step != step:
        raise GrainmixError(
            f"{origin}: lane {number} is at step {lane.step:,}, not {printable(step)}. "
            "Take the states of all hosts at the same step."
        )
    return lane


class _Damage(Exception):
    """The place of a fault in a lane, and its cause."""


def _load_cursors(data: Any, run: Run) -> CursorTable:
    """Checks a column at a time, which is many times quicker than a cursor at a time."""
    rows = run.source_rows
    if not isinstance(data, Mapping) or data.keys() != rows.keys():
        raise _Damage("cursors: they are not those of the run's sources")
    cursors = list(map(data.__getitem__, rows))
    try:
        columns: dict[str, Any] = {"stream": (), "pieces": (), "strides": ()}
        present = {"next", *itertools.chain.from_iterable(cursors)}
        for key, (default, check) in _CURSOR.items():
            values = [cursor.get(key, default) for cursor in cursors] if key in present else []
            is_empty = check is _TRIPLES and not any(values) and set(map(type, values)) <= {list}
            if values and not is_empty:
                columns[key] = _checked(check, values, key, rows)
        counts = [cursor.get("counts", {}) for cursor in cursors]
        present = set(itertools.chain.from_iterable(counts))
        if not all(issubclass(kind, Mapping) for kind in set(map(type, counts))):
            raise TypeError
    except (AttributeError, TypeError):
        raise _Damage("cursors: a cursor or its counts is not an object") from None
    for key in Counts._fields:
        if key in present:
            columns[key] = _checked(_NATURALS, [own.get(key, 0) for own in counts], key, rows)

    table = CursorTable.of_columns(rows, columns)
    # Negative credit is repaid one turn at a time, so an impossible amount would hang the lane.
    if max(map(abs, columns.get("credit", [0]))) > _MAX_CREDIT:
        raise _Damage("cursors: a credit is more than any record costs")
    (_, _, first, stop), (_, start, end, step) = table.pieces.T, table.strides.T
    if (first > stop).any() or (start >= end).any() or not step.all():
        raise _Damage("cursors: a piece or a stride runs backwards")
    return table


def _checked(check: TypeAdapter[Any], data: Any, key: str, rows: Mapping[str, int] = {}) -> Any:
    """With `rows`, the data is a column of the cursors."""
    try:
        return check.validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = [key, *first["loc"]]
        if rows:
            place[:2] = ["cursors", list(rows)[int(place[1])], key]
        raise _Damage(f"{printable('.'.join(map(str, place)))}: {first['msg']}") from None


def _is_sound(pending: Sequence[Pending], places: Sequence[Sequence[int]], run: Run) -> bool:
    """Whether the pending pieces fit their rows. Older formats have pieces with no places."""
    sizes = Counter[int]()
    for (_, _, first, stop), (row, _, size, _) in zip(pending, places, strict=False):
        sizes[row] += size if size <= stop - first else ENDLESS
    settings = run.settings
    rows = (settings.balance_steps or 0) * (settings.global_batch_size or 0) // settings.lanes
    width = settings.width
    if settings.kind == "records" and places:  # records that were not acknowledged
        rows, width = len(places), ENDLESS
    return (
        len(places) == len(pending) * bool(rows)
        and all(name in run.sources and first <= stop for name, _, first, stop in pending)
        and all(row < rows and size <= width for row, size in sizes.items())
    )
