"""What a start or a change did, as data and as a sentence."""

import itertools
import logging
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from grainmix.errors import printable, quote
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.schedule import ScheduleEntry
from grainmix.state.mixtures import outline
from grainmix.state.model import Run, SourceState, State
from grainmix.state.selection import selection_notes
from grainmix.state.settings import BUDGET, CUTTING
from grainmix.state.table import Tally

Action = Literal["kept", "re-added", "added", "removed"]

_SHOWN = 30
_log = logging.getLogger("grainmix")


@dataclass(frozen=True)
class SourceChange:
    """What happened to one source."""

    name: str
    action: Action
    before: float
    after: float
    """Shares of the whole mixture."""
    record: int
    pass_number: int
    """Where it stands: `record` records of this pass, counted from 1, are done."""
    exact: bool
    """False on a host that sees only some lanes, and scales up from those."""
    notes: tuple[str, ...] = ()
    """Other changes, such as a new name or cap."""

    def describe(self, with_place: bool = True) -> str:
        words = {
            "kept": _shares(self.before, self.after) if self.before != self.after else "",
            "added": "added",
            "removed": "removed",
            "re-added": f"re-added at {_shares(self.after)}",
        }
        parts = [part for part in (words[self.action], *self.notes) if part]
        if with_place and self.action != "added":
            place = f"at {'' if self.exact else 'about '}record {self.record:,}"
            if self.action != "removed" or self.pass_number > 1:
                place += f" (pass {self.pass_number:,})"
            parts.append(f"{'parked' if self.action == 'removed' else 'goes on'} {place}")
        return f"{printable(self.name)} {', '.join(parts)}"


@dataclass(frozen=True)
class Report:
    """What the last change did. `str(report)` is the line that was logged."""

    step: int
    cause: str
    """One of "start", "resume", "update", "watch", "set_shares" or "schedule"."""
    sources: tuple[SourceChange, ...] = ()
    settings: tuple[str, ...] = ()
    """Changes that are not about one source, such as "seq_len 2048 → 4096"."""
    warnings: tuple[str, ...] = ()

    @property
    def changed(self) -> bool:
        return bool(self.sources or self.settings)

    def describe(self, with_places: bool = True) -> str:
        parts = [
            f"{printable(change.name)} {_shares(change.after)}"
            if self.cause == "start"
            else change.describe(with_places)
            for change in self.sources[:_SHOWN]
        ]
        if len(self.sources) > _SHOWN:
            parts.append(f"{len(self.sources) - _SHOWN:,} more sources")
        return "; ".join([*parts, *self.settings]) or "nothing changed"

    @property
    def summary(self) -> str:
        """The words for the run's log, where thousands of calls of `set_shares` must fit."""
        if self.cause == "set_shares" and len(self.sources) > 3:
            return f"new shares for {len(self.sources):,} sources"
        return self.describe(with_places=False)

    def log(self) -> None:
        """An edit is a warning, so that it shows in a job that never set up logging."""
        planned = self.cause in ("start", "schedule", "set_shares") or not self.changed
        level = logging.INFO if planned else logging.WARNING
        _log.log(level, "grainmix: step %s, %s: %s", f"{self.step:,}", self.cause, self)
        for warning in self.warnings:
            _log.warning("grainmix: %s", warning)

    def __str__(self) -> str:
        return self.describe()


def compare(
    state: State,
    new: Run,
    mixture: Mixture,
    text: str,
    cause: str,
    renames: Mapping[str, str],
    edited: bool,
) -> Report:
    """How the run `new` differs from that of `state`, whose sources have their new names."""
    old = state.run
    former = {new_name: old_name for old_name, new_name in renames.items()}
    is_same = not old.log or old.log[-1].mixture == text
    moved, warnings = (set(), []) if is_same else _compare_mixtures(old, mixture, state.step)
    changes, tally = [], Tally(state)
    warnings += _overlaps(old, new)
    warnings += [
        f"source {quote(name)} gives nothing: its max_epochs comes to less than one record."
        for name, source in new.sources.items()
        if source.cap == 0 and name in mixture.leaves and cause not in ("schedule", "set_shares")
    ]
    for name, after in new.sources.items():
        before = old.sources.get(name) or SourceState(after.id, None, after.fingerprint)
        notes = [f"renamed from {printable(former[name])}"] if name in former else []
        if before.started and after.share:
            notes += ["moved"] * (name in moved)
            keys = [
                key for key in ("cap", "overflow") if getattr(before, key) != getattr(after, key)
            ]
            notes += [_arrow(key, getattr(before, key), getattr(after, key)) for key in keys]
        notes += _data_notes(before, after) if before.started else []
        if notes or before.share != after.share:
            done = state.progress(name, tally.counts(name).settled) if name in old.sources else 0
            passes, record = after.order.passes.place(done)
            place = (record, passes + 1, state.is_whole)
            action = _action(before, after)
            changes.append(
                SourceChange(name, action, before.share, after.share, *place, tuple(notes))
            )
    changes.sort(key=lambda c: (get_args(Action).index(c.action), -c.after, c.name))

    pairs = [(key, getattr(old, key), getattr(new, key)) for key in ("unit", "stop")]
    if old.settings.seed is not None:  # an imported state knows no settings to compare with
        reported = ("lanes", "global_batch_size", *CUTTING, *BUDGET)
        pairs += [(k, getattr(old.settings, k), getattr(new.settings, k)) for k in reported]
    settings = [_arrow(*pair) for pair in pairs if pair[1] != pair[2]]
    if edited and not changes and not settings:
        settings = ["the mixture changed, with no effect at this step"]
    return Report(state.step, cause, tuple(changes), tuple(settings), tuple(warnings))


def _data_notes(before: SourceState, after: SourceState) -> list[str]:
    """What changed in a source's files, order and exclusions."""
    old, new, notes = before.fingerprint, after.fingerprint, []
    if files := len(new.files) - len(old.files):
        notes.append(f"adopted {files:,} file{'s' * (files > 1)} ({new.size - old.size:,} records)")
    if before.in_blocks != after.in_blocks:
        start, order = after.eras[-1].start if after.eras else 0, after.order
        number = order.passes.place(start - 1)[0] + 2
        notes.append(
            f"{'block order' if after.in_blocks else 'a full shuffle'} from pass {number:,}"
        )
    return notes + selection_notes(before.selection, after.selection)


def _compare_mixtures(old: Run, after: Mixture, step: int) -> tuple[set[str], list[str]]:
    """The sources whose paths were edited, and warnings of edits that the schedule overrides."""
    before = outline(old.log[-1].mixture)
    paths = {name: source.path for name, source in before.leaves.items()}
    moved = {name for name, s in after.leaves.items() if paths.get(name, s.path) != s.path}

    def overridden(mixture: Mixture, name: str, by: ScheduleEntry) -> list[float | None]:
        until = itertools.takewhile(
            lambda e: e.clock != by.clock or e.start < by.start, mixture.schedule
        )
        earlier = [e.weights[name] for e in until if name in e.weights and is_past(e)]
        return [mixture.entries[name].source.weight, *earlier]

    def is_past(entry: ScheduleEntry) -> bool:
        return entry.start + entry.elapsed(step, tokens) >= entry.stairs()[0]

    tokens = old.tokens(step)
    past = [(number, entry) for number, entry in enumerate(after.schedule, 1) if is_past(entry)]
    last = {name: (number, entry) for number, entry in past for name in entry.weights}
    return moved, [
        f"the new weight of {quote(name)} is overridden by schedule entry {number} ({entry.when}), "
        f"which is past. Edit that entry, add one for step {step:,}, or use set_shares()."
        for name, (number, entry) in last.items()
        if name in before.entries
        and overridden(before, name, entry) != overridden(after, name, entry)
    ]


def _overlaps(old: Run, new: Run) -> list[str]:
    """Warns of a new source that looks like a removed one and some more files."""

    def files(source: SourceState) -> set[tuple[str, int, int]]:
        fingerprint = source.fingerprint
        return set(
            zip(
                map(os.path.basename, fingerprint.files),
                fingerprint.counts,
                fingerprint.sizes,
                strict=True,
            )
        )

    def is_altered(before: SourceState, after: SourceState) -> bool:
        """Whether a rename would go unnoticed, because of adopted files or exclusions."""
        return bool(before.eras or before.selection or after.selection)

    gone = {n: files(s) for n, s in old.sources.items() if s.share and not new.sources[n].share}
    added = {n: files(s) for n, s in new.sources.items() if gone and n not in old.sources}
    return [
        f"source {quote(name)} seems to have the files of {quote(former)} and more. It starts "
        f"afresh, so it repeats what {quote(former)} gave. To go on, keep the old name."
        for former, few in gone.items()
        for name, many in added.items()
        if few < many or (many <= few and is_altered(old.sources[former], new.sources[name]))
    ]


def _action(before: SourceState, after: SourceState) -> Action:
    if bool(before.share) == bool(after.share):
        return "kept"
    if before.share:
        return "removed"
    return "re-added" if before.started else "added"


def _arrow(name: str, before: Any, after: Any) -> str:
    """Describes a changed value, as in "seq_len 2,048 → 4,096"."""
    shown = [f"{v:,}" if isinstance(v, int) else printable(v or "none") for v in (before, after)]
    return f"{name} {shown[0]} → {shown[1]}"


def _shares(*shares: float) -> str:
    """Shares with two decimals, or as many as it takes to tell them apart and from 0."""
    least = min(filter(None, shares), default=1)
    digits = 1 - math.floor(math.log10(least)) if least < 0.01 else 2
    while digits < 17 and len({f"{share:.{digits}f}" for share in shares}) < len(shares):
        digits += 1
    return " → ".join(f"{share:.{digits}f}" for share in shares)
