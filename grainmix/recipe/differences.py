"""How a report words the edits that change no share yet: of later stages, and of the loss."""

from collections.abc import Iterator

from grainmix.errors import listing, printable, quote
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.schedule import ScheduleEntry

_ENTRIES_SHOWN, _WEIGHTS_SHOWN = 10, 8
_KEYS = ("ramp", "global_batch_size", "seq_len", "skip")


def differences(before: Mixture, after: Mixture, step: int, tokens: int) -> list[str]:
    """Notes on such edits, for a run that is at `step` and `tokens`."""
    notes = []
    for is_on, word in ((True, "on"), (False, "off")):
        now = (name for name, leaf in after.leaves.items() if leaf.mask_repeats == is_on)
        if names := [n for n in now if before.leaves.get(n, after.leaves[n]).mask_repeats != is_on]:
            notes.append(f"mask_repeats {word} for {listing(names, 3)}")
    return notes + _of_schedule(before, after, step, tokens)


def _of_schedule(before: Mixture, after: Mixture, step: int, tokens: int) -> list[str]:
    """A note for each coming entry that was added, edited or removed, and for a new past entry."""

    def is_coming(entry: ScheduleEntry) -> bool:
        return entry.elapsed(step, tokens) < max(entry.ramp, entry.skip or 0)

    former = [entry for entry in before.full_schedule if is_coming(entry)]
    known, notes, past = {entry.when for entry in before.schedule}, [], []
    for number, entry in enumerate(after.full_schedule, 1):
        title = f"schedule entry {number} ({_title(entry)})"
        if not is_coming(entry):
            is_new = entry.when not in known and entry.elapsed(step, tokens) > entry.ramp
            past += [f"{title} is past, and applies at once"] * bool(is_new and entry.subjects)
        elif (old := _counterpart(entry, former, after)) is None:
            notes.append(", ".join([f"{title} added", *_of_entry(None, entry)]))
        else:
            former.remove(old)
            if edits := list(_of_entry(old, entry)):
                notes.append(f"{title}: {', '.join(edits)}")
    notes += [f"schedule entry ({_title(entry)}) removed" for entry in former]
    if len(notes) > _ENTRIES_SHOWN:
        notes[_ENTRIES_SHOWN:] = [f"{len(notes) - _ENTRIES_SHOWN:,} more edits of the schedule"]
    return past[-1:] + notes


def _title(entry: ScheduleEntry) -> str:
    return f"{quote(entry.name)}, {entry.when}" if entry.name else entry.when


def _counterpart(
    entry: ScheduleEntry, former: list[ScheduleEntry], after: Mixture
) -> ScheduleEntry | None:
    """The earlier form of `entry`: by its name, its start, or else its content if it has moved."""
    starts = {other.when for other in after.schedule}
    named = (old for old in former if old.name and old.name == entry.name)
    timed = (old for old in former if (old.when, old.subjects) == (entry.when, entry.subjects))
    moved = (
        o
        for o in former
        if o.when not in starts and (o.weights, o.shape) == (entry.weights, entry.shape)
    )
    return next(named, None) or next(timed, None) or next(moved, None)


def _of_entry(old: ScheduleEntry | None, new: ScheduleEntry) -> Iterator[str]:
    def arrow(what: str, was: float | None, now: float | None, absent: str) -> str:
        first, second = (absent if v is None else f"{v:,.10g}" for v in (was, now))
        return f"{what} {first} → {second}" if old else f"{what} {second}"

    if old and old.when != new.when:
        yield f"moved from {old.when}"
    if old and old.name != new.name:
        yield f"renamed from {quote(old.name)}" if old.name else "named"
    for key in _KEYS:
        was, now = getattr(old, key, None) or None, getattr(new, key) or None
        if was != now:
            yield arrow(key, was, now, "none")
    if new.other_hosts != bool(old and old.other_hosts):
        yield f"for {'other' if new.other_hosts else 'these'} hosts"
    before, after = old.weights if old else {}, new.weights
    names = [name for name in before | after if before.get(name) != after.get(name)]
    names.sort(key=lambda name: -abs(before.get(name, 0) - after.get(name, 0)))
    if names:
        words = (arrow(printable(n), before.get(n), after.get(n), "kept") for n in names)
        yield f"weights {listing(words, _WEIGHTS_SHOWN)}"
