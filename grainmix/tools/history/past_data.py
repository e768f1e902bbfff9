"""The files and the exclusion lists that a run had at an earlier step, wherever they are now."""

import bisect
import itertools
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from grainmix.change import refusals
from grainmix.errors import GrainmixError, listing, quote
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.source import Source
from grainmix.sources.catalog.paths import files_under, left_out, matching, roots_of
from grainmix.sources.select.exclusions import RecordList
from grainmix.state.fingerprint import Fingerprint
from grainmix.state.model import Change, Run, SourceState, State
from grainmix.state.selection import Part, list_kind, part_of
from grainmix.storage import fs
from grainmix.tools.editing import moved
from grainmix.tools.history.lists import list_as_it_was
from grainmix.tools.history.log import Period, periods, places
from grainmix.tools.history.route import Route


class PastData:
    """Turns each logged mixture of a route into one that reads what the run read then.

    Args:
        given: A mixture whose paths and Python objects stand in for the logged ones.
    """

    def __init__(self, route: Route, given: Mixture | None) -> None:
        self._given, self._run = given, route.next_checkpoint.run
        self.periods = periods(self._run)
        self._whole = periods(replace(self._run, log=(*self._run.log, *route.sequel)))
        self._places = places(self._whole)
        self._number, self._replayed = 0, self._run.sources
        # A skip is not a period of its own, and has the mixture of the entry before it.
        numbers = itertools.accumulate((c.cause != "skip" for c in self._run.log[1:]), initial=0)
        self._numbers = dict(zip(map(id, self._run.log), numbers, strict=True))
        self._steered: dict[str, set[str]] = defaultdict(set)
        """By mixture, the sources that `set_shares` named."""
        for period in self.periods:
            self._steered[period.change.mixture].update(period.mixture.fixed_shares)
        self._edits = [
            (number, period)
            for number, period in enumerate(self.periods)
            if period.change.adopted or period.change.redrawn
        ]
        self._opened: list[str] = []
        self.is_unchecked = False
        """Whether a replay opened a view that the checkpoint no longer holds."""
        self._scratch = tempfile.TemporaryDirectory()
        self._firsts: dict[str, list[int]] = {}
        self.mixture = self._period.mixture
        """The last result of `mixture_at`."""
        self.names = {name for period in self._whole for name in period.names}
        """Every name that a source of the run has had."""

    def move_to(self, change: Change) -> dict[str, float] | None:
        """Moves to the period that `change` begins, and returns its argument for `set_shares`."""
        self._number = self._numbers[id(change)]
        fixed, names = self._period.mixture.fixed_shares, self._period.mixture.leaves
        return {name: fixed.get(name, 0) for name in names} if change.shares else None

    def mixture_at(self, step: int, before: State | None) -> Mixture:
        """The current period's mixture, for a resume at `step` from the state `before`."""
        period, change = self._period, self._period.change
        former = {new: old for old, new in change.renamed.items()}
        known, keys = before.run.sources if before else {}, {}
        needed = period.mixture.needed(step, period.tokens(step))
        self._opened = list(dict.fromkeys([*needed, *self._steered[change.mixture]]))
        for name in self._opened:
            saved = known.get(former.get(name, name)) or known.get(name)
            selection = change.selected.get(name, saved.selection if saved else "")
            keys[name] = self._keys(name, selection)
            self.is_unchecked |= self._run.is_bound(period.names[name]) and not self.source(name)
        # A parked source's path is spelled as when it is opened, or else its return is a move.
        for name in period.mixture.leaves.keys() & known.keys() - keys.keys():
            with suppress(GrainmixError):
                keys[name] = self._path(name, period.mixture.leaves[name])
        self.mixture = self._parsed(keys)
        return self.mixture

    def mixture_of(self, name: str, selection: str, keys: dict[str, Any]) -> Mixture:
        """The current period's mixture, in which only `name` can be opened. It gets `keys` too."""
        return self._parsed({name: self._keys(name, selection, "exclude" in keys) | keys})

    def excludes(self, name: str, selection: str) -> list[dict[str, Any]]:
        """A source's `exclude`, with each list as it was when the source had `selection`."""
        logged = self._period.mixture.leaves[name]
        # The run accepted the entries, whose files may be gone by now.
        excludes = [one.options() | {"shared": True} for one in logged.exclude]
        for k, one in enumerate(one for one in excludes if one.get("records")):
            if isinstance(path := one["records"], str):
                one["records"] = self._list(name, logged, path, part_of(selection, list_kind(k)))
        return excludes

    def latest(self, name: str) -> tuple[str, Source]:
        """The name and the entry that a source of the present mixture had last."""
        latest = self._whole[self._number].names[name]
        if self._given and latest in self._given.leaves:
            return latest, self._given.leaves[latest]
        return latest, next(self._entries(latest))[0]

    def place(self, name: str, index: int) -> str:
        """A record's entry in a list of places."""
        mark = self._replayed[name].fingerprint
        if name not in self._firsts:
            self._firsts[name] = [0, *itertools.accumulate(mark.counts)]
        number = bisect.bisect_right(self._firsts[name], index) - 1
        return f"{mark.files[number]}:{index - self._firsts[name][number]}".removeprefix(":")

    def source(self, name: str) -> SourceState | None:
        """A source's view in the present mixture, with the files that it had then.

        It is None if the source was never begun, or if the run no longer holds that view.
        """
        final, now = self._period.names[name], self._period.change.step
        if not self._run.is_bound(final):
            return None
        source, later = self._run.sources[final], 0
        edits = (p for p in self._edits if p[0] > self._number)
        for _, period in edits:
            change, typed = period.change, [n for n, to in period.names.items() if to == final]
            if any(n in change.redrawn for n in typed):
                ends = range(min(now + 1, change.step), change.step + 1)
                views = [
                    v for v in self._run.formers if v.name in (name, *typed) and v.step in ends
                ]
                # Of several views that ended at one step, the one that is left may be any.
                at_once = [p for _, p in self._edits if p.change.step == change.step]
                if len(views) != 1 or sum(_redraws(p, final) for p in at_once) > 1:
                    return None
                source = views[0].source
                break
            later += sum(change.adopted.get(n, 0) for n in typed)
        if later:
            return replace(source, fingerprint=_without_last(source.fingerprint, later))
        return source

    def files(self, name: str) -> tuple[str, ...]:
        """The files that a source had in the present mixture, or none if those are not known."""
        source = self.source(name)
        return source.fingerprint.files if source else ()

    def check(self, run: Run) -> None:
        """Compares the sources that a replay has opened with the checkpoint's."""
        self._replayed, self._firsts = run.sources, {}
        for name in self._opened:
            if name in run.sources and (saved := self.source(name)):
                refusals.check_fingerprint(name, saved.fingerprint, run.sources[name].fingerprint)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Rewords an error about files that the run excluded later, or no longer lists."""
        try:
            yield
        except GrainmixError as error:
            sizes: dict[str | None, int] = {}
            for period in self._whole:
                for typed, selection in period.change.selected.items():
                    name, size = period.names.get(typed), part_of(selection, "files").size
                    is_later = period.change.step > self._period.change.step
                    is_named = f"source {quote(typed)}" in str(error)
                    if is_later and is_named and size > sizes.get(name, 0):
                        raise GrainmixError(
                            f"the replay begins before step {period.change.step:,}, so it needs "
                            f"the files that source {quote(typed)} excluded then. Restore them, or "
                            "trace batches after a later checkpoint.\n"
                            + str(error).partition(" To go on without")[0]
                        ) from error
                    sizes[name] = size
            if self.is_unchecked:
                raise GrainmixError(
                    "the replay needs a source as it was before a redraw, and the checkpoint no "
                    "longer lists those files. If files have arrived since, give a folder with a "
                    f"checkpoint from before that redraw's pass ended.\n{error}"
                ) from error
            raise

    def close(self) -> None:
        self._scratch.cleanup()

    @property
    def _period(self) -> Period:
        return self.periods[self._number]

    def _keys(self, name: str, selection: str, has_exclude: bool = False) -> dict[str, Any]:
        logged = self._period.mixture.leaves[name]
        keys = self._objects(name, logged) | self._path(name, logged)
        return keys if has_exclude else keys | {"exclude": self.excludes(name, selection)}

    def _parsed(self, keys: dict[str, dict[str, Any]]) -> Mixture:
        period = self._period
        file = self._given.file if self._given and _is_gone(period.folder) else period.change.file
        # A replay makes the batches that the run skipped.
        schedule = [
            entry.to_dict() | ({"skip": None, "name": "skip"} if entry.skip else {})
            for entry in period.mixture.schedule
        ]
        edited = period.mixture.spelled_out().with_keys(keys, schedule=schedule)
        return Mixture.parse(edited.to_dict(), file)

    def _entries(self, latest: str) -> Iterator[tuple[Source, str | None]]:
        """The entries that a source has had, with their mixtures' folders, latest first."""
        return (
            (period.mixture.leaves[typed], period.folder)
            for period in reversed(self._whole)
            for typed, name in period.names.items()
            if name == latest
        )

    def _own(self, name: str) -> Source | None:
        """A source's entry in the given mixture."""
        given, final = self._given.leaves if self._given else {}, self._period.names[name]
        latest = self._whole[self._number].names[name]
        return given.get(latest) or (None if final in self._places else given.get(final))

    def _objects(self, name: str, logged: Source) -> dict[str, Any]:
        keys = ["data"] * (logged.data is not None) + ["transform"] * callable(logged.transform)
        found = {key: getattr(self._own(name), key, None) for key in keys}
        if missing := [key for key, value in found.items() if value is None]:
            raise GrainmixError(
                f"source {quote(self._period.names[name])}: its {missing[0]} is a Python object, "
                "which a checkpoint does not hold. Call grainmix.trace() with the run's mixture."
            )
        return found

    def _path(self, name: str, logged: Source) -> dict[str, Any]:
        if not logged.path:
            return {}
        latest, own = self._whole[self._number].names[name], self._own(name)
        later = self._whole[self._number + 1 :]
        same = list(itertools.takewhile(lambda p: not _redraws(p, latest), later))
        had = self._places[latest]
        if len(same) < len(later):  # a later path is of other files, unless it has these too
            had = places([self._whole[self._number], *same])[latest] + had * bool(self.files(name))
            own = own if self.files(name) else None
        if not self._given:
            tried, remedy = had, " If its files have moved, give --mixture."
        elif own and own.path:
            tried, remedy = [(own.path, self._given.folder), *had * (len(same) < len(later))], ""
        else:
            tried = [
                (path, self._given.folder if _is_gone(folder) else folder) for path, folder in had
            ]
            remedy = f" The mixture that you gave has no source {quote(latest)}. Add it there."
        errors = []
        for path, folder in tried:
            try:
                return {"path": _only(self.files(name), moved(path, folder), logged, folder)}
            except GrainmixError as error:
                errors.append(error)
        raise GrainmixError(f"source {quote(self._period.names[name])}: {errors[0]}{remedy}")

    def _list(self, name: str, logged: Source, typed: str, part: Part) -> str:
        """A file with the exclusion list as it was then, found under any of the list's paths."""
        if not part.size:
            fs.write_bytes(empty := os.path.join(self._scratch.name, "empty.txt"), b"")
            return empty
        own = self._own(name)
        entries = [(own, self._given.folder)] if own and self._given else []
        entries += [(logged, self._period.folder), *self._entries(self.latest(name)[0])]
        for entry, folder in entries:
            for records in RecordList.of(entry, folder):
                with suppress(GrainmixError):
                    if path := list_as_it_was(records, part, self._scratch.name):
                        return path
        raise GrainmixError(
            f"source {quote(name)}: at step {self._period.change.step:,} its list "
            f"{quote(typed)} had {part.size:,} entries, and the file is gone or "
            "no longer begins with those. Name a copy of that list in --mixture. A list that is "
            "only appended to can always be replayed."
        )


def _redraws(period: Period, latest: str) -> bool:
    return any(period.names.get(name) == latest for name in period.change.redrawn)


def _without_last(mark: Fingerprint, count: int) -> Fingerprint:
    """A fingerprint as it was before its last `count` files were adopted."""
    columns = {key: getattr(mark, key)[:-count] for key in ("files", "counts", "sizes", "samples")}
    stop = min(mark.stop, sum(columns["counts"]))
    return replace(mark, **columns, stop=stop, adopted=max(0, mark.adopted - count))


def _is_gone(folder: str | None) -> bool:
    return folder is not None and not fs.is_remote(folder) and not os.path.isdir(folder)


def _only(
    names: Sequence[str], patterns: list[str], logged: Source, folder: str | None
) -> list[str]:
    """Narrows `patterns` so that the source reads only the files `names`, and no later ones."""
    paths = matching(logged.model_copy(update={"path": patterns}), folder, names)
    if not (roots := roots_of(paths, names, logged)):
        return patterns
    files, present = files_under(roots[0], names, paths), set(paths)
    unread = left_out(logged, folder, files)  # they stay, as they decide the files' shared folder
    if gone := [name for name in names if files[name] not in present and name not in unread]:
        raise GrainmixError(f"the path no longer matches {listing(gone)}.")
    kept = sorted(present.intersection(files[name] for name in unread.union(names)))
    return kept if len(kept) < len(paths) else patterns
