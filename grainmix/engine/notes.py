"""What a lane tells the user about its sources: new passes, and records that were given up."""

import bisect
import logging
from collections.abc import Mapping, Sequence

from grainmix.engine.overflow import is_over_budget
from grainmix.engine.tables import Pieces
from grainmix.errors import GrainmixError, quote
from grainmix.formats.records import Skip
from grainmix.state.model import Cursor, Run

Note = tuple[int, str]
"""A log level and a message, to be logged when the batch that caused it is delivered."""

_LOSSES = {
    "truncated_records": "a record longer than a row was truncated",
    "dropped_records": "a record that is empty or too long was dropped",
    "bad_records": "a bad record was skipped ({})",
}
_PASSES_NOTED = (*range(2, 10), *(10**power for power in range(1, 20)))


_REMEDIES = {
    Skip.DROPPED: "empty, bad or too long, so it can give nothing. Check its field, allow longer "
    "records, or remove it.",
    Skip.EXCLUDED: "excluded, and no other source has records left. Exclude fewer.",
    Skip.FILTERED: 'filtered out, so it can give nothing. Loosen its "filter", or remove it.',
}


def gives_nothing(name: str, count: int, why: Skip) -> GrainmixError:
    """The error for a source whose last `count` records were skipped, the last one for `why`."""
    cause = _REMEDIES[max(why, Skip.DROPPED)]
    return GrainmixError(f"source {quote(name)}: {count:,} records in a row were {cause}")


class Notes:
    """Collects one lane's notes until its step is made."""

    def __init__(self, run: Run, cursors: Mapping[str, Cursor]) -> None:
        self._notes: list[Note] = []
        self.last_faults: dict[str, str] = {}
        self._run, self._noted = run, dict(cursors)
        self._alone: set[str] = set()

    def take(self) -> list[Note]:
        notes, self._notes = self._notes, []
        return notes

    def of_source(self, name: str, after: Cursor) -> None:
        """Warns of a new pass, and of the first record that is truncated, dropped or skipped."""
        before, self._noted[name] = self._noted[name], after
        lanes, passes = self._run.settings.lanes, self._run.sources[name].order.passes
        old, new = (passes.place(cursor.next - lanes)[0] + 1 for cursor in (before, after))
        low, high = (bisect.bisect_right(_PASSES_NOTED, number) for number in (old, new))
        for number in _PASSES_NOTED[low:high]:
            # Under a cap or "all_exhausted", the user has asked for the repeats.
            is_asked = self._run.sources[name].cap is not None or self._run.stop == "all_exhausted"
            level = logging.INFO if is_asked else logging.WARNING
            text = f"source {quote(name)} starts pass {number:,}, repeating its records"
            self._notes.append((level, text))
        for key, cause in _LOSSES.items():
            if getattr(after.counts, key) and not getattr(before.counts, key):
                cause = cause.format(self.last_faults.get(name))
                self._warn(name, f": {cause}. stats() counts these as {key}")

    def of_rows(self, pieces: Pieces, names: Sequence[str]) -> None:
        """Warns of a source's first record that is over the budget of `batch_by_tokens`."""
        settings = self._run.settings
        if settings.max_tokens and len(pieces) == 1 and is_over_budget(pieces, settings)[0]:
            piece = pieces[0]
            if (name := names[piece["feed"]]) not in self._alone:
                self._alone.add(name)
                self._warn(
                    name,
                    f": record {piece['index']:,} has {piece['size']:,} tokens, over the budget, "
                    'and makes a batch by itself. overflow="drop" would drop it',
                )

    def of_exhausted(self, name: str) -> None:
        self._notes.append((logging.INFO, f"source {quote(name)} is exhausted"))

    def of_excluded(self, name: str) -> None:
        self._warn(name, " gives a lane only excluded records, so the others take its turns there")

    def _warn(self, name: str, text: str) -> None:
        self._notes.append((logging.WARNING, f"source {quote(name)}{text}"))
