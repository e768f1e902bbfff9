"""A whole recipe, and the shares and caps that it implies."""

import bisect
import math
import os
from collections.abc import Iterator, Mapping, Set
from fractions import Fraction
from functools import cached_property
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import PrivateAttr, ValidationError, model_validator

from grainmix.errors import GrainmixError, one_of, printable, quote, suggest
from grainmix.recipe import checks, defaults, tree
from grainmix.recipe.schedule import ScheduleEntry, weights_at
from grainmix.recipe.source import Source, SourceKeys
from grainmix.recipe.text import Place
from grainmix.recipe.validation import explain
from grainmix.recipe.values import BY_NAME, Name, canonical_name, exact, normalised

Unit = Literal["records", "tokens"]
Stop = Literal["never_exhausted", "first_exhausted", "all_exhausted"]

OPEN_KEYS = {"stop": "never_exhausted", "train_on": "answers"}
"""Keys, with their defaults, that a job config may set unless the mixture spells them out."""


class Mixture(SourceKeys):
    """A parsed and frozen mixture. It holds no rank, tokenizer or open file.

    Its keyword arguments are the top-level keys of the mixture file. A key of a source, given
    here, is the default for every source.

    Examples:
        >>> sources = {"web": Source(path="web/", weight=3), "code": Source(path="code/", weight=1)}
        >>> Mixture(sources=sources).with_weights({"code": 3}).shares()
        {'code': Fraction(1, 2), 'web': Fraction(1, 2)}
    """

    sources: Annotated[dict[Name, Source], BY_NAME]
    """The sources and groups, by name."""
    unit: Literal[Unit, "by_format"] = "records"
    """What the weights count. "by_format" is tokens over token files, and otherwise records."""
    stop: Stop = "never_exhausted"
    """When the stream ends."""
    schedule: tuple[ScheduleEntry, ...] = ()
    """Later changes of weight, batch size and length, in the order in which they begin."""

    _file: str | None = PrivateAttr(None)
    _split: str | None = PrivateAttr(None)
    _fixed: dict[str, float] = PrivateAttr({})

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
    def entries(self) -> dict[str, tree.Node]:
        """Every source and group, by name."""
        return {entry.name: entry for entry in tree.walk(self.sources, (), self.max_epochs)}

    @cached_property
    def leaves(self) -> dict[str, Source]:
        """Every source, without the groups, in order of name and with its defaults filled in."""
        return dict(sorted(defaults.completed(self, self.sources).items()))

    @cached_property
    def full_schedule(self) -> tuple[ScheduleEntry, ...]:
        """The schedule, in which each `replace` is spelled out as weights of 0."""
        return tuple(tree.replaced(e, self.entries) if e.replace else e for e in self.schedule)

    @property
    def is_union(self) -> bool:
        """Whether no weight is given at all, so that shares follow the sources' sizes."""
        return not self._weights and not self._fixed

    @property
    def counts_tokens(self) -> bool:
        """Whether the shares are shares of tokens. Those of a union never are."""
        return self.unit == "tokens" and not self.is_union

    @property
    def fixed_shares(self) -> Mapping[str, float]:
        """The shares from `set_shares`, which override groups and the schedule. Usually empty."""
        return self._fixed

    @cached_property
    def groups(self) -> dict[str, list[str]]:
        """The sources of each group, at any depth. A group comes before the groups inside it."""
        groups = (e for e in self.entries.values() if e.source.sources is not None)
        return {group.name: tree.leaves_under(group.name, group.source) for group in groups}

    @property
    def kept_groups(self) -> list[list[str]]:
        """The sources of each group whose `keep_share` is in force, inner groups first."""
        kept = (name for name in reversed(self.groups) if self.entries[name].source.keep_share)
        return [] if self._fixed else [self.groups[name] for name in kept]

    def shares(
        self, step: int = 0, sizes: Mapping[str, int] | None = None, *, tokens: int = 0
    ) -> dict[str, Fraction]:
        """Each source's share of the whole. Sources at weight 0 are left out.

        Args:
            step: The step, for schedule entries that are keyed by step.
            sizes: Record counts, 1 each by default. Siblings without weights divide in proportion
                to their records times their `max_epochs`. A source of 0 records has no share.
            tokens: The token count, for schedule entries that are keyed by tokens.
        """
        counts = dict.fromkeys(self.entries, 1) | dict(sizes or {})
        if self._fixed:
            return normalised({n: share for n, share in self._fixed.items() if counts.get(n, 1)})
        shares = tree.divide(self.sources, self.weights(step, tokens), counts, self._epochs)
        return dict(sorted(shares.items()))

    def needed(self, step: int = 0, tokens: int = 0) -> list[str]:
        """The sources that have a share at `step` or later, in order of first need.

        Those that have a share only by `fixed_shares` come last.
        """
        zero = {name for name, weight in self.weights(step, tokens).items() if not weight}
        now = [n for n in self.leaves if not zero or zero.isdisjoint((n, *self.entries[n].groups))]
        later = (
            n for switch in self.switches(step, tokens) for n, has in switch.present.items() if has
        )
        return list(dict.fromkeys([*now, *later, *self._fixed]))

    def weights(self, step: int = 0, tokens: int = 0) -> dict[str, Fraction]:
        """The weight of each source and group that has one, as the schedule has moved it."""
        return weights_at(step, tokens, self._weights, self.full_schedule)

    def switches(self, step: int = 0, tokens: int = 0) -> Iterator[tree.Switch]:
        """The later points of the schedule at which sources may gain or lose their share."""
        weights = self.weights(step, tokens)
        return tree.switches(self.entries, weights, self.full_schedule, step, tokens)

    def next_change(self, step: int, tokens: int = 0, positions: int | None = None) -> float:
        """The first step after `step` at which the schedule changes anything, or infinity.

        Entries keyed by tokens count only with the `positions` in a batch at `step`.
        """

        def after(now: int, points: list[int]) -> list[int]:
            at = bisect.bisect_right(points, now)
            return points[at : at + 1]

        steps = after(step, self._points["step"])
        if positions:
            steps += [
                step - (tokens - t) // positions for t in after(tokens, self._points["tokens"])
            ]
        return min(steps, default=math.inf)

    def to_skip(self, step: int) -> int:
        """How many batches the schedule drops from `step` on, by the entries that have begun."""
        return max((stop - step for start, stop in self._skips if start <= step < stop), default=0)

    def cap(self, name: str, size: int) -> int | None:
        """How many positions of a source of `size` records may be read, or None for all."""
        return math.floor(self._epochs[name] * size) if self.entries[name].max_epochs else None

    def with_weights(self, weights: Mapping[str, Any]) -> Self:
        """A copy in which some sources and groups have new weights.

        A weight is relative to its siblings, and the schedule still applies. To give each source
        a share of the whole, use the iterator's `set_shares`. Numbers that look like such shares
        are refused if groups would make other shares of them.

        Args:
            weights: The new weights, by the name of a source or a group.
        """
        named = {canonical_name(name): w for name, w in weights.items()}
        changed = self.with_keys({name: {"weight": weight} for name, weight in named.items()})
        given = {name: changed.entries[name].source.weight or 0 for name in named}
        if fault := checks.misread_shares(given, changed.entries, changed.shares):
            raise GrainmixError(f"with_weights() {fault} Or use the iterator's set_shares().")
        return changed

    def with_unit(self, unit: Unit) -> Self:
        """A copy that counts `unit`, if this mixture leaves its unit to the files' format.

        Args:
            unit: "records" or "tokens".
        """
        one_of("unit", unit, get_args(Unit))
        return self.model_copy(update={"unit": unit}) if self.unit == "by_format" else self

    def with_fixed_shares(self, shares: Mapping[str, float]) -> Self:
        """A copy with other `fixed_shares`, all above 0. They are no part of `to_dict`."""
        if shares == self._fixed:
            return self
        fixed = self.model_copy()
        fixed._fixed = dict(sorted(shares.items()))
        return fixed

    @property
    def has_pairs(self) -> bool:
        """Whether a source that is read holds preference pairs."""
        return any(self.leaves[name].chosen is not None for name in self.needed())

    def with_fields(self, fields: Mapping[str, str]) -> Self:
        """A copy in which the sources that name no field of their own name `fields`."""
        bare = [name for name, source in self.leaves.items() if not source.names_fields]
        return self.with_keys(dict.fromkeys(bare, fields))

    def with_keys(self, keys: Mapping[str, Mapping[str, Any]], **options: Any) -> Self:
        """A copy with new `keys` in the named sources and groups, and new `options` at the top.

        Args:
            keys: By the name of a source or a group, the keys to set there.
            **options: The keys to set at the top of the mixture.
        """
        fields = self._as_dict(OPEN_KEYS.keys()) | options
        for name, new in keys.items():
            if name not in self.entries:
                hint = suggest(name, self.entries)
                raise GrainmixError(f"no source is named {quote(name)}. {hint}")
            entry = fields
            for key in self.entries[name].place:
                entry = entry[str(key)]
            entry.update(new)
        return self.parse(fields, self._file, split=self._split)

    def beside(self, file: str | None) -> Self:
        """A copy whose relative paths start from the folder of `file`."""
        return self.parse(self._as_dict(OPEN_KEYS.keys()), file)

    def spelled_out(self) -> Self:
        """The same mixture, in which each source has all of its keys and inherits none."""

        def bare(entry: SourceKeys, members: Mapping[str, Source]) -> dict[str, Any]:
            own = {k: v for k, v in entry.options().items() if k not in defaults.INHERITED}
            below = {
                name: bare(member, member.sources)
                if member.sources
                else self.leaves[name].options()
                for name, member in members.items()
            }
            return own | {"sources": below}

        return self.parse(bare(self, self.sources), self._file, split=self._split)

    def options(self) -> dict[str, Any]:
        """The keys that differ from their defaults. A `shuffle` that is left out is not true."""
        return super().options() | self.model_dump(include={"shuffle"}, exclude_unset=True)

    def to_dict(self) -> dict[str, Any]:
        """The long form, without defaults. It is JSON unless a source holds Python objects."""
        return self._as_dict(set())

    def _as_dict(self, kept: Set[str]) -> dict[str, Any]:
        """The long form. The keys `kept` stay wherever they are given, even as their defaults."""

        def plain(entry: Source | Mixture, above: Set[str]) -> dict[str, Any]:
            # A default that overrides a value from above must stay.
            overrides = (entry.model_fields_set & above) - {"exclude", "filter"}
            fields = entry.options() | {key: getattr(entry, key) for key in sorted(overrides)}
            if entry.path:
                fields["path"] = entry.path[0] if len(entry.path) == 1 else list(entry.path)
            if entry.sources is not None:
                above = above | (fields.keys() & defaults.INHERITED)
                fields["sources"] = {name: plain(one, above) for name, one in entry.sources.items()}
            return fields

        fields = plain(self, kept)
        if self.schedule:
            fields["schedule"] = [entry.to_dict() for entry in self.schedule]
        return fields

    @cached_property
    def _weights(self) -> dict[str, Fraction]:
        weights = ((name, entry.source.weight) for name, entry in self.entries.items())
        return {name: exact(weight) for name, weight in weights if weight is not None}

    @cached_property
    def _epochs(self) -> dict[str, Fraction]:
        return {name: exact(entry.max_epochs or 1) for name, entry in self.entries.items()}

    @cached_property
    def _skips(self) -> list[tuple[int, int]]:
        return [(entry.start, entry.start + entry.skip) for entry in self.schedule if entry.skip]

    @cached_property
    def _points(self) -> dict[str, list[int]]:
        """For each clock, the points at which the schedule changes something."""
        points: dict[str, set[int]] = {"step": set(), "tokens": set()}
        for entry in (entry for entry in self.schedule if entry.subjects):
            points[entry.clock].update(entry.stairs(), [entry.start] * bool(entry.shape))
        return {clock: sorted(found) for clock, found in points.items()}

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        checks.check_tree(
            self.sources, self.entries, self.unit == "by_format" and not self.is_union
        )
        for name, source in self.leaves.items():
            checks.check_leaf(self.entries[name], source)
        checks.check_schedule(self.schedule, self.entries)
        checks.check_replacements(self.schedule, self.full_schedule, self.entries)
        checks.check_some_share(next(iter(self.sources)), set(self.shares()), self.switches())
        return self
