"""A whole recipe, and the shares and caps that it implies."""

import bisect
import math
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping
from fractions import Fraction
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import PrivateAttr, ValidationError, model_validator

from grainmix.errors import GrainmixError, listing, printable, quote, suggest
from grainmix.limits import MAX_NESTING, MAX_SOURCES
from grainmix.recipe.schedule import ScheduleEntry, turning_points, weights_at
from grainmix.recipe.selection import INHERITED, NewFiles, Shuffle
from grainmix.recipe.source import Source, is_stream
from grainmix.recipe.text import Place
from grainmix.recipe.validation import Invalid, Model, explain
from grainmix.recipe.values import BY_NAME, TOO_MANY, Epochs, Name, Percent, exact

Unit = Literal["records", "tokens"]
Stop = Literal["never_exhausted", "first_exhausted", "all_exhausted"]


class Entry(NamedTuple):
    """A source or a group, as it stands in the tree."""

    name: str
    source: Source
    place: Place
    max_epochs: float | None


class Mixture(Model):
    """The recipe, parsed and frozen. It holds no rank, tokenizer or open file."""

    sources: Annotated[dict[Name, Source], BY_NAME]
    """The sources and groups, by name."""
    unit: Unit = "records"
    """What the weights count."""
    stop: Stop = "never_exhausted"
    """When the stream ends."""
    max_epochs: Epochs | None = None
    """How many passes may be read of each source that does not say."""
    shuffle: Shuffle = True
    """The order of each source that does not say."""
    new_files: NewFiles = "ignore"
    """What each source that does not say does with files that arrive during a run."""
    schedule: tuple[ScheduleEntry, ...] = ()
    """Later changes of weight, in order of step."""

    _file: str | None = PrivateAttr(None)
    _split: str | None = PrivateAttr(None)

    @classmethod
    def parse(
        cls,
        fields: Any,
        file: str | None = None,
        lines: Mapping[Place, int] | None = None,
        split: str | None = None,
    ) -> Self:
        """Validates the long form. Relative paths are tried from the folder of `file`."""
        try:
            mixture = cls.model_validate(fields)
        except ValidationError as error:
            raise explain(error, printable(file or "mixture"), lines) from None
        mixture._file, mixture._split = file, split
        return mixture

    @property
    def file(self) -> str | None:
        """The file that this was read from."""
        return self._file

    @property
    def split(self) -> str | None:
        """The split of that file, if it is a manifest."""
        return self._split

    @property
    def folder(self) -> str | None:
        """Where relative paths are tried first."""
        return os.path.dirname(self._file) if self._file else None

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """Every source and group, by name."""
        return {entry.name: entry for entry in _walk(self.sources, (), self.max_epochs)}

    @cached_property
    def leaves(self) -> dict[str, Source]:
        """Every source, without the groups, in order of name and with the mixture's defaults."""
        defaults = {key: value for key, value in self.options().items() if key in INHERITED}

        def completed(source: Source) -> Source:
            missing = {k: v for k, v in defaults.items() if k not in source.model_fields_set}
            return source.model_copy(update=missing) if missing else source

        entries = sorted(self.entries.items())
        return {name: completed(e.source) for name, e in entries if e.source.sources is None}

    @property
    def is_union(self) -> bool:
        """Whether no weight is given at all, so that shares follow the record counts."""
        return not self._weights

    def shares(self, step: int = 0, sizes: Mapping[str, int] | None = None) -> dict[str, Fraction]:
        """Each source's part of the whole at `step`. Sources at weight 0 are left out.

        Siblings without weights split by `sizes`, their record counts (1 if not given).
        """
        weights = weights_at(step, self._weights, self.schedule)

        def split(members: Mapping[str, Source]) -> dict[str, Fraction]:
            parts = {
                name: {name: Fraction(1)} if source.sources is None else split(source.sources)
                for name, source in members.items()
            }
            claims = {
                name: weights[name] if name in weights else sum(count[leaf] for leaf in part)
                for name, part in parts.items()
                if part and (name not in weights or weights[name])
            }
            total = sum(claims.values())
            return {
                leaf: share * claim / total
                for name, claim in claims.items()
                for leaf, share in parts[name].items()
            }

        count = defaultdict(lambda: 1, sizes or {})
        return dict(sorted(split(self.sources).items()))

    def needed(self, step: int = 0) -> list[str]:
        """The sources that have a share at `step` or later, in order of first need."""
        later = (name for turn, names in self._turns if turn > step for name in names)
        return list(dict.fromkeys([*self.shares(step), *later]))

    def next_change(self, step: int) -> float:
        """The first step after `step` at which the schedule moves the weights, or infinity."""
        index = bisect.bisect_right(self._stairs, step)
        return self._stairs[index] if index < len(self._stairs) else math.inf

    def cap(self, name: str, size: int) -> int | None:
        """How many positions of a source of `size` records may be read, or None for all."""
        epochs = self.entries[name].max_epochs
        return None if epochs is None else math.floor(exact(epochs) * size)

    def with_weights(self, weights: Mapping[str, Any]) -> Self:
        """A copy in which the named sources and groups have new weights."""
        named = {unicodedata.normalize("NFC", str(name)): w for name, w in weights.items()}
        return self.with_keys({name: {"weight": weight} for name, weight in named.items()})

    @property
    def has_pairs(self) -> bool:
        """Whether a source that is read holds preference pairs."""
        return any(self.leaves[name].chosen is not None for name in self.needed())

    def with_fields(self, fields: Mapping[str, str]) -> Self:
        """A copy in which the sources that name no field of their own name `fields`."""
        bare = [name for name, source in self.leaves.items() if not source.names_fields]
        return self.with_keys(dict.fromkeys(bare, fields))

    def with_keys(self, keys: Mapping[str, Mapping[str, Any]], **options: Any) -> Self:
        """A copy with new `keys` in the named sources and groups, and new `options` at the top."""
        fields = self.to_dict() | options
        for name, new in keys.items():
            if name not in self.entries:
                hint = suggest(name, self.entries)
                raise GrainmixError(f"no source is named {quote(name)}. {hint}")
            entry = fields
            for key in self.entries[name].place:
                entry = entry[str(key)]
            entry.update(new)
        return self.parse(fields, self._file, split=self._split)

    def to_dict(self) -> dict[str, Any]:
        """The long form, without defaults. It is JSON unless a source holds Python objects."""

        def plain(source: Source) -> dict[str, Any]:
            fields = source.options()
            if source.path:
                fields["path"] = source.path[0] if len(source.path) == 1 else list(source.path)
            if source.sources is not None:
                fields["sources"] = {name: plain(member) for name, member in source.sources.items()}
            return fields

        fields = self.options()
        fields["sources"] = {name: plain(source) for name, source in self.sources.items()}
        if self.schedule:
            fields["schedule"] = [e.options() | {"weights": dict(e.weights)} for e in self.schedule]
        return fields

    @cached_property
    def _weights(self) -> dict[str, Fraction]:
        weights = ((name, entry.source.weight) for name, entry in self.entries.items())
        return {name: exact(weight) for name, weight in weights if weight is not None}

    @cached_property
    def _stairs(self) -> list[int]:
        return sorted({stair for entry in self.schedule for stair in entry.stairs()})

    @cached_property
    def _turns(self) -> list[tuple[int, list[str]]]:
        return [(turn, list(self.shares(turn))) for turn in turning_points(self.schedule)]

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_names(self)
        _check_siblings(self, self.sources, ())
        for entry in self.entries.values():
            if entry.source.sources is not None:
                _check_siblings(self, entry.source.sources, entry.place)
        for name, source in self.leaves.items():
            _check_leaf(self.entries[name], source)
        _check_schedule(self)
        if not self.shares(0):
            first = next(iter(self.sources))
            raise Invalid("every weight is 0. Give at least one above 0.", "sources", first)
        for index, change in enumerate(self.schedule):
            if not self.shares(change.step + change.ramp):
                raise Invalid("leaves every weight at 0. Keep one above 0.", "schedule", index)
        return self


def _walk(members: Mapping[str, Source], place: Place, epochs: float | None) -> Iterator[Entry]:
    if len(place) > MAX_NESTING:
        raise Invalid(f"groups are nested over {MAX_NESTING // 2} deep. Use fewer.", *place)
    for name, source in members.items():
        entry = Entry(name, source, (*place, "sources", name), source.max_epochs or epochs)
        yield entry
        yield from _walk(source.sources or {}, entry.place, entry.max_epochs)


def _check_names(mixture: Mixture) -> None:
    for entry in _walk(mixture.sources, (), None):
        if mixture.entries[entry.name].place != entry.place:
            raise Invalid("the name is used twice, groups included. Rename one.", *entry.place)
    if len(mixture.leaves) > MAX_SOURCES:
        raise Invalid(TOO_MANY)


def _check_leaf(entry: Entry, source: Source) -> None:
    """Checks a source that has the mixture's defaults filled in."""
    if source.slice and source.new_files == "adopt":
        cause = 'would move when files are adopted. Use "exclude", or "new_files": "ignore".'
        raise Invalid(cause, *entry.place, "slice")
    if is_stream(source.data):
        needs_size = {
            "has no weight": source.weight is None,
            'has a "slice"': source.slice,
            'has a "max_epochs" that is not whole': (entry.max_epochs or 0) % 1,
        }
        if fault := next((fault for fault, found in needs_size.items() if found), None):
            cause = f"{fault}, which needs a size that a stream does not tell. Correct that."
            raise Invalid(cause, *entry.place)


def _check_schedule(mixture: Mixture) -> None:
    free = 0
    for index, entry in enumerate(mixture.schedule):
        if entry.step < free:
            cause = f"step {entry.step:,} is out of order, or inside the ramp before it."
            raise Invalid(f"{cause} Use step {free:,} or later.", "schedule", index, "step")
        free = entry.step + max(entry.ramp, 1)
        for name in entry.weights:
            place = ("schedule", index, "weights", name)
            if name not in mixture.entries:
                hint = suggest(name, mixture.entries)
                raise Invalid(f"no source is named {quote(name)}. {hint}", *place)
            if mixture.entries[name].source.weight is None:
                raise Invalid("has no weight to change. Give it and its siblings one.", *place)


def _check_siblings(mixture: Mixture, members: Mapping[str, Source], place: Place) -> None:
    if not members:
        raise Invalid("lists no sources. Add one.", *place)
    bare = [name for name, source in members.items() if source.weight is None]
    if 0 < len(bare) < len(members):
        raise Invalid(
            f"has no weight, unlike {listing(sorted(members.keys() - bare), 3)}. "
            "Give weights to all siblings or to none.",
            *(*place, "sources", bare[0]),
        )
    if len(bare) > 1 and mixture.unit == "tokens" and not mixture.is_union:
        raise Invalid(
            f"{listing(bare, 3)} have no weights, and record counts cannot stand in for weights "
            "of tokens. Give each a weight, or list their paths in one source.",
            *place,
        )
    weights = [(s.weight, (*place, "sources", n, "weight")) for n, s in members.items() if s.weight]
    for index, entry in enumerate(mixture.schedule):
        named = entry.weights.keys() & members.keys()
        weights += [(entry.weights[n], ("schedule", index, "weights", n)) for n in sorted(named)]
    if any(isinstance(weight, Percent) for weight, _ in weights):
        for weight, at in weights:
            if weight > 1 and not isinstance(weight, Percent):
                raise Invalid(
                    f"some weights have a percent sign and {weight:g} has none, so its size is in "
                    "doubt. Use the sign on all siblings or on none.",
                    *at,
                )
