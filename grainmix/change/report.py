"""What a start or a change did, as data and as a sentence."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from grainmix.change.handover import Handover
from grainmix.errors import listing, printable
from grainmix.recipe.differences import differences
from grainmix.recipe.mixture import Mixture
from grainmix.state.mixtures import outline
from grainmix.state.model import Cause, Run, SourceState, State, View
from grainmix.state.passes import passes_at, passes_of_view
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
    """False on a host that sees only some lanes, or if inherited records are estimated."""
    notes: tuple[str, ...] = ()
    """Other changes, such as a new name or cap."""
    inherits: tuple[str, ...] | None = None
    """If the source begins a new order, the sources whose deliveries it does not repeat."""

    def describe(self, with_place: bool = True) -> str:
        words = {
            "kept": _shares(self.before, self.after) if self.before != self.after else "",
            "added": "added",
            "removed": "removed",
            "re-added": f"re-added at {_shares(self.after)}",
        }
        parts = [part for part in (words[self.action], *self.notes) if part]
        if with_place and self.action != "added" and self.inherits is None:
            place = f"at {'' if self.exact else 'about '}record {self.record:,}"
            if self.action != "removed" or self.pass_number > 1:
                place += f" (pass {self.pass_number:,})"
            parts.append(f"{'parked' if self.action == 'removed' else 'goes on'} {place}")
        return f"{printable(self.name)} {', '.join(parts)}"


@dataclass(frozen=True)
class Report:
    """What the last change did. `str(report)` is the line that was logged."""

    step: int
    cause: Cause
    """One of "start", "resume", "update", "watch", "set_shares" or "schedule"."""
    sources: tuple[SourceChange, ...] = ()
    settings: tuple[str, ...] = ()
    """Changes that are not about one source, such as "seq_len 2048 → 4096"."""
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """Facts that are no change, such as how many entries of an exclusion list match."""

    @property
    def changed(self) -> bool:
        return bool(self.sources or self.settings)

    def describe(self, with_places: bool = True) -> str:
        parts = [
            f"{printable(change.name)} {_shares(change.after)}"
            if self.cause is Cause.START
            else change.describe(with_places)
            for change in self.sources[:_SHOWN]
        ]
        if len(self.sources) > _SHOWN:
            parts.append(f"{len(self.sources) - _SHOWN:,} more sources")
        return "; ".join([*parts, *self.settings]) or "nothing changed"

    @property
    def summary(self) -> str:
        """The words for the run's log, where thousands of calls of `set_shares` must fit."""
        if self.cause is Cause.SET_SHARES and len(self.sources) > 3:
            return f"new shares for {len(self.sources):,} sources"
        return self.describe(with_places=False)

    def log(self) -> None:
        _log.info("step %s, %s: %s", f"{self.step:,}", self.cause, self)
        for warning in self.warnings:
            _log.warning("%s", warning)

    def __str__(self) -> str:
        return "; ".join([self.describe(), *self.notes])


def compare(
    state: State,
    new: Run,
    mixture: Mixture,
    text: str,
    cause: Cause,
    renames: Mapping[str, str],
    edited: bool,
    handover: Handover,
) -> Report:
    """How the run `new` differs from that of `state`, whose sources have their new names."""
    old = state.run
    former = {new_name: old_name for old_name, new_name in renames.items()}
    is_same = not old.log or old.log[-1].mixture == text
    moved, past = (set(), []) if is_same else _compare_mixtures(old, mixture, state.step)
    changes, tally = [], Tally(state)
    for name, after in new.sources.items():
        before = old.sources.get(name) or SourceState(after.id, None, after.fingerprint)
        notes = [f"renamed from {printable(former[name])}"] if name in former else []
        if before.started and after.share:
            notes += ["moved"] * (name in moved)
            keys = [
                key for key in ("cap", "overflow") if getattr(before, key) != getattr(after, key)
            ]
            notes += [_arrow(key, getattr(before, key), getattr(after, key)) for key in keys]
        inherits = None
        if name in handover.edits:
            donors = handover.donors.get(name, ())
            inherits = tuple(dict.fromkeys(view.name for view in donors))
            notes = [note for note in notes if not note.startswith(("moved", "cap "))]
            notes += selection_notes(before.selection, after.selection) * before.started
            notes += _view_notes(name, handover.edits[name], donors, new)
        elif before.started:
            notes += _data_notes(before, after)
        if notes or before.share != after.share:
            done = state.progress(name, tally.counts(name).settled) if name in old.sources else 0
            done = done if inherits is None else handover.starts.get(name, 0)
            ahead = passes_at(after, done, new.formers) - after.order.passes.completed(done)
            passes, record = after.order.passes.place(done + round(ahead * after.size))
            place = (record, passes + 1, state.is_whole and not ahead)
            action = _action(before, after)
            changes.append(
                SourceChange(
                    name, action, before.share, after.share, *place, tuple(notes), inherits
                )
            )
    changes.sort(key=lambda c: (get_args(Action).index(c.action), -c.after, c.name))

    pairs = [(key, getattr(old, key), getattr(new, key)) for key in ("unit", "stop") if old.log]
    if old.settings.seed is not None:  # an imported state knows no settings to compare with
        reported = ("lanes", "global_batch_size", *CUTTING, *BUDGET)
        pairs += [(k, getattr(old.settings, k), getattr(new.settings, k)) for k in reported]
    settings = [_arrow(*pair) for pair in pairs if pair[1] != pair[2]] + past
    if edited and not changes and not settings:
        settings = ["the mixture changed, with no effect at this step"]
    return Report(state.step, cause, tuple(changes), tuple(settings), notes=tuple(handover.notes))


def _view_notes(name: str, keys: Sequence[str], donors: Sequence[View], run: Run) -> list[str]:
    """Why a source begins a new view, and what it inherits."""
    if not donors:
        return ["starts afresh"]
    notes = [f"{key} changed" for key in keys if key not in ("filter", "sample")]
    amounts = []
    for view in donors:
        passes = passes_of_view(view, run.formers)
        amounts.append(f"{'itself' if view.name == name else view.name} ({passes:,.2f} passes)")
    return [*notes, f"inherits from {listing(amounts)}"]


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
    """The sources whose paths were edited, and notes on edits that the state does not show."""
    before, tokens = outline(old.log[-1].mixture), old.tokens(step)
    paths = {name: source.path for name, source in before.leaves.items()}
    moved = {name for name, s in after.leaves.items() if paths.get(name, s.path) != s.path}
    return moved, differences(before, after, step, tokens)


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
