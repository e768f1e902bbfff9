"""The records that `mix(acknowledge=True)` has handed out, and the trainer has not yet used.

The engine counts them as delivered. A saved state has them as pending again, so a resume gives
them first.
"""

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from grainmix.engine.steps import Step
from grainmix.errors import GrainmixError, quote, shown
from grainmix.formats.records import Draw
from grainmix.sources.source import OpenSource
from grainmix.state.cursors import pending_rows, with_pending
from grainmix.state.model import Pending, Run, State

DrawId = tuple[str, int, int]


class _Out(NamedTuple):
    """A record that is handed out: the step after its own, and its piece as a state holds it."""

    step: int
    piece: Pending
    place: tuple[int, int, int]


class Owed:
    """The records of one host that are handed out and not acknowledged, oldest first."""

    def __init__(self) -> None:
        self._out: dict[DrawId, _Out] = {}

    def hand_out(self, step: Step) -> Draw | list[Draw]:
        """Notes the records of a step, and returns its element with their passes."""
        (rows,), is_list = step.rows, isinstance(step.element, list)
        pieces = rows.pieces[["feed", "position", "stop", "charge", "size"]].tolist()
        records, draws = step.element if is_list else [step.element], []
        for record, (number, position, stop, charge, size) in zip(records, pieces, strict=False):
            feed = rows.feeds[number]
            number = feed.source.order.passes.place(position)[0] + 1
            draws.append(draw := Draw._make((*record, number)))
            piece = (feed.name, position, 0, stop)
            self._out[draw.id] = _Out(step.state.step, piece, (charge, min(size, stop), 0))
        return draws if is_list else next(iter(draws), Draw._make((*step.element, 0)))

    def settle(self, ids: Iterable[DrawId]) -> None:
        given = [tuple(one) if isinstance(one, list | tuple) else one for one in ids]
        settled = {one for one in given if one != ("", -1, 0)}  # padding is never owed
        if unknown := settled - self._out.keys():
            raise GrainmixError(
                f"{shown(next(iter(unknown)))} is not the id of a record that is owed. Give a list "
                "of each draw's id, once, to the iterator that drew them."
            )
        self._out = {key: out for key, out in self._out.items() if key not in settled}

    def added_to(self, state: State) -> State:
        """`state`, in which the records that are owed from before its step are undelivered."""
        owed = [out for out in self._out.values() if out.step <= state.step]
        if not owed:
            return state
        ((number, lane),) = state.lanes.items()
        cursors, rows = dict(lane.cursors), []
        for _, group in itertools.groupby(owed, lambda out: out.step):
            row = []
            for _, (name, *span), place in group:
                position, first, stop = span
                cursor, counts = cursors[name], cursors[name].counts
                counts = counts._replace(records=counts.records - 1, tokens=counts.tokens - stop)
                cursors[name] = cursor._replace(counts=counts)
                if state.run.sources[name].share:
                    row.append(((name, position, first, stop), place))
                else:  # a parked source gives it if the source comes back
                    pieces = ((position, first, stop), *cursor.pieces)
                    cursors[name] = cursors[name]._replace(pieces=pieces)
            rows += [row] * bool(row)
        lane = with_pending(lane._replace(cursors=cursors), [*rows, *pending_rows(lane)])
        return State(state.run, {number: lane})

    def check_kept(self, old: Run, new: Run) -> None:
        """Refuses a change that would move the records that are owed to another place."""
        for name in {key[0] for key in self._out}:
            if name not in new.sources or new.sources[name].lineage != old.sources[name].lineage:
                raise GrainmixError(
                    f"source {quote(name)} would be redrawn while some of its records are not "
                    "acknowledged. Acknowledge them first, or make the change at a resume."
                )


def check_can_be_owed(sources: Mapping[str, OpenSource]) -> None:
    for name, source in sources.items():
        if source.fingerprint.is_sequential:
            raise GrainmixError(
                f"source {quote(name)} is a stream, which cannot give an earlier record again. "
                "For acknowledge=True, store it in files or in a list."
            )
