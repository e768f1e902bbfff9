"""Refusing a split or a merge that would train on records that their last source excluded."""

import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from grainmix.change.report import Report
from grainmix.errors import GrainmixError, quote
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.source import Source
from grainmix.sources.catalog.named_files import NamedFiles
from grainmix.sources.catalog.paths import exclusions, name_of
from grainmix.sources.select.exclusions import RecordList
from grainmix.sources.select.scan import plain_selector
from grainmix.sources.select.selector import KEPT
from grainmix.sources.source import OpenSource
from grainmix.state.mixtures import outline
from grainmix.state.model import Change, Run, View
from grainmix.state.overlap import same_files
from grainmix.state.selection import list_kind, part_of
from grainmix.storage.files import Files

_ENTRIES_SHOWN = 20


def check_exclusions(
    old: Run, new: Run, report: Report, sources: Mapping[str, OpenSource], files: Files
) -> None:
    """Refuses if a source that begins to inherit lacks an `exclude` of a source before it."""
    heirs = [change.name for change in report.sources if change.inherits]
    log, parse = (*old.log, new.log[-1]), functools.cache(outline)
    if not (heirs and any('"exclude"' in change.mixture for change in old.log)):
        return
    for name in heirs:
        heir, inherits, donors = sources[name], new.sources[name].lineage.inherits, []
        for view in (view for view in new.formers if view.id in inherits):
            ends = (k for k, c in enumerate(log) if k and c.step == view.step and c.redrawn)
            end = next(ends, 0) if view.id < old.former_count else len(old.log)
            donors.append(_Donor(view, heir, *_last_entry(view.name, log, end, parse)))
        for donor in (donor for donor in donors if donor.view.name != name):
            # Outside a split, a source of excluded files alone is meant to read them.
            before = old.sources.get(donor.view.name)
            is_split = before and before.share and donor.view.name not in sources
            lacking = [*donor.lifted_files(donors)] if is_split or donor.read_any else []
            if lacking := [*lacking, *donor.lifted_lists(donors, files)]:
                raise donor.refusal(lacking)


def _last_entry(
    name: str, log: Sequence[Change], end: int, parse: Callable[[str, str | None], Mixture]
) -> tuple[Source, str | None]:
    """A source's entry before `log[end]`, and its mixture's folder. The log may have lost it."""
    for at in reversed(range(len(log))):
        if at < end and name in (mixture := parse(log[at].mixture, log[at].file)).leaves:
            return mixture.leaves[name], mixture.folder
        name = {new: old for old, new in log[at].renamed.items()}.get(name, name)
    return Source.model_construct(), None


class _Donor:
    """A former view that `heir` inherits, with what it excluded of the heir's files."""

    def __init__(self, view: View, heir: OpenSource, entry: Source, folder: str | None) -> None:
        self.view, self._heir, self._entry, self._folder = view, heir, entry, folder

    @functools.cached_property
    def _common(self) -> dict[int, int]:
        return same_files(self._heir.fingerprint, self.view.source.fingerprint)

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        """The heir's files by the donor's names for them, even those that it never took up."""
        paths, own = self._heir.paths, self.view.source.fingerprint.files
        names = {at: own[k] for at, k in self._common.items()}
        inner = ((at, name) for at, name in names.items() if name and not name.startswith("../"))
        for at, name in list(inner)[:1]:
            root = paths[at].rsplit("/", name.count("/") + 1)[0] + "/"
            others = (k for k, path in enumerate(paths) if path.startswith(root))
            names = {k: name_of(root, paths[k]) for k in others} | names
        return {name: at for at, name in names.items()}

    @functools.cached_property
    def _paths(self) -> dict[str, str]:
        return {name: self._heir.paths[at] for name, at in self._numbers.items()}

    @functools.cached_property
    def _other_names(self) -> dict[str, str]:
        """From the donor's name of a file to the heir's, where the two differ."""
        own = self._heir.fingerprint.files
        return {name: own[at] for name, at in self._numbers.items() if name != own[at]}

    @functools.cached_property
    def _excluded(self) -> set[int]:
        found = exclusions(self._entry, self._folder, self._paths).values()
        return {self._numbers[name] for names in found for name in names}

    @property
    def read_any(self) -> bool:
        """Whether the heir has a file that this view was reading when it ended."""
        return not self._common.keys() <= self._excluded

    def lifted_files(self, donors: Sequence["_Donor"]) -> Iterator[dict[str, Any]]:
        """The `exclude` of files that the heir lacks. A file that another donor read is no loss."""
        if not self._entry.excluded_files:
            return
        mark, firsts = self._heir.fingerprint, self._heir.firsts
        lifted = {k for k in self._excluded if firsts[k] < mark.stop and mark.start < firsts[k + 1]}
        lifted -= self._heir.excluded_files | self._later(donors)
        for other in donors:
            is_earlier = other.view.id in self.view.source.lineage.inherits
            if not is_earlier and other.view.source.filter in ("", self.view.source.filter):
                lifted -= other._common.keys() - other._excluded
        if lifted and self._other_names:
            yield {"files": [self._heir.fingerprint.files[at] for at in sorted(lifted)]}
        elif lifted:
            yield {"files": self._entry.excluded_files}

    def lifted_lists(self, donors: Sequence["_Donor"], files: Files) -> Iterator[dict[str, Any]]:
        """The `exclude` of each list of records that the heir lacks."""
        if not (self._entry.lists and (numbers := self._common.keys() - self._later(donors))):
            return
        own = [records.part for records in self._heir.selector.lists] if self._heir.selector else []
        for k, records in enumerate(RecordList.of(self._entry, self._folder)):
            part = part_of(self.view.source.selection, list_kind(k))
            if not part.size or (part in own and (records.key or not self._other_names)):
                continue
            try:
                is_lifted = self._delivers(records.read(self.view.name, files), numbers)
            except GrainmixError:  # the list is gone
                is_lifted = True
            if is_lifted:
                where: Any = self._entry.lists[k].records
                if not isinstance(where, str) and where[_ENTRIES_SHOWN:]:
                    where = [*where[:_ENTRIES_SHOWN], "…"]
                yield {"records": where} | ({"key": records.key} if records.key else {})

    def refusal(self, lacking: list[dict[str, Any]]) -> GrainmixError:
        heir, donor = quote(self._heir.name), quote(self.view.name)
        lines = [one | {"shared": True} for one in lacking]
        line = json.dumps(lines if lines[1:] else lines[0], ensure_ascii=False)
        naming = ""
        if self._other_names and any("records" in one and "key" not in one for one in lacking):
            was, now = map(quote, next(iter(self._other_names.items())))
            naming = f", with each place under this source's name for its file: {now} for {was}"
        return GrainmixError(
            f"source {heir} inherits from {donor}, and would train on records that {donor} "
            f'excludes. Give {heir} "exclude": {line}{naming}. To lift the exclusion, remove that '
            "line in a later edit of its own."
        )

    def _later(self, donors: Sequence["_Donor"]) -> set[int]:
        """The files that went on to a later donor, whose exclusions count for them instead."""
        later = (other for other in donors if self.view.id in other.view.source.lineage.inherits)
        return {at for other in later for at in other._common}

    def _delivers(self, records: RecordList, numbers: set[int]) -> bool:
        """Whether the heir may deliver a listed record from its files `numbers`."""
        heir, mark = self._heir, self._heir.fingerprint
        selector = heir.selector or plain_selector(heir)
        if records.key:
            left = records.hashes
            for own in (own for own in selector.lists if own.key == records.key):
                left = left[~own.has(left)]
            return bool(len(left))
        named = NamedFiles(self._paths, self._folder)
        for file in records.files:
            if (name := named.exactly(file)) is not None and (at := self._numbers[name]) in numbers:
                listed = records.indices_in(file)
                listed = heir.firsts[at] + listed[listed < mark.counts[at]]
                listed = listed[(listed >= mark.start) & (listed < mark.stop)]
                if np.any(selector.by_place(listed) == KEPT):
                    return True
        return False
