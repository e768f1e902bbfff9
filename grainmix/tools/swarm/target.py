"""The large run that weights are sought for: its mixture, its budget, and what may vary."""

import copy
import dataclasses
import fnmatch
import math
from collections.abc import Mapping, Sequence
from typing import Any

from grainmix.change.steering import with_unit_of
from grainmix.errors import GrainmixError, quote, suggest
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.source import Source
from grainmix.recipe.tree import leaves_under
from grainmix.storage import fs
from grainmix.text.reading import Reading
from grainmix.tools.editing import entries_of, move_paths
from grainmix.tools.sizes import Size, sizes_for_planning
from grainmix.tools.words import amount


@dataclasses.dataclass(frozen=True)
class Part:
    """A source whose share varies, or a group that varies as a whole."""

    members: dict[str, float]
    """The fixed ratios of the part's sources, which sum to 1."""
    present: float
    """The share of tokens that the mixture's weights give the part."""
    tokens: float
    epoch: float
    """The tokens of the part after which its first source has been read once."""
    most: float
    """The largest share with which no source reaches its `max_epochs`."""


@dataclasses.dataclass(frozen=True)
class Target:
    """The large run."""

    fields: dict[str, Any]
    """The long form of the mixture."""
    folder: str | None
    """Where the relative paths in `fields` start."""
    tokens: int
    parts: dict[str, Part]

    def moved_to(self, folder: str) -> "Target":
        fields = copy.deepcopy(self.fields)
        for entry in (fields, *(entry for _, entry in entries_of(fields["sources"]))):
            move_paths(entry, self.folder, fs.resolved(folder))  # ".." follows links
        return dataclasses.replace(self, fields=fields, folder=folder)

    def with_shares(self, shares: Mapping[str, float]) -> dict[str, Any]:
        """The fields of the mixture in which the parts have these shares of the tokens."""
        mixture, fields = Mixture.parse(self.fields), copy.deepcopy(self.fields)
        by_source = {
            name: shares.get(key, 0) * ratio
            for key, part in self.parts.items()
            for name, ratio in part.members.items()
        }
        weights = _weights(mixture.sources, by_source, keep_sums=moves_weights(mixture))
        for name, entry in entries_of(fields["sources"]):
            entry["weight"] = float(f"{weights[name]:.9g}")
        return fields | {"unit": "tokens"}


def moves_weights(mixture: Mixture) -> bool:
    return any(entry.weights for entry in mixture.schedule)


def _weights(
    members: Mapping[str, Source], shares: Mapping[str, float], keep_sums: bool
) -> dict[str, float]:
    """A weight for each of `members` and for all below them. Siblings sum to 1.

    With `keep_sums`, siblings keep their old sum, so that a schedule's weights still fit. The
    members of a group without a share keep their weights.
    """
    old = {name: 1.0 if one.weight is None else one.weight for name, one in members.items()}
    new = {n: sum(shares.get(k, 0) for k in leaves_under(n, one)) for n, one in members.items()}
    total = sum(new.values()) / (sum(old.values()) if keep_sums and any(old.values()) else 1)
    weights = {name: share / total for name, share in new.items()} if total else old
    for member in members.values():
        weights |= _weights(member.sources or {}, shares, keep_sums)
    return weights


def measure(
    mixture: Mixture, tokens: int, groups: Sequence[str], reading: Reading, sample: int | None
) -> tuple[Target, dict[str, Size], list[str]]:
    """The target, the sizes of the sources that it will read, and warnings.

    Args:
        groups: Names or patterns of the groups that vary as a whole.
    """
    needed = mixture.needed()
    sizes, warnings = sizes_for_planning(mixture, needed, reading, sample, by_records=True)
    present = _present(mixture, sizes)
    taken = set[str]()
    for pattern in groups:
        matches = [g for g in mixture.groups if g == pattern or fnmatch.fnmatchcase(g, pattern)]
        if not matches:
            hint = suggest(pattern, mixture.groups) if mixture.groups else "The mixture has none."
            raise GrainmixError(f"no group is named {quote(pattern)}. {hint}")
        taken.update(matches)
    sources: dict[str, list[str]] = {}
    for name in present:
        key = next((group for group in mixture.entries[name].groups if group in taken), name)
        sources.setdefault(key, []).append(name)
    if len(sources) < 2:
        raise GrainmixError("fewer than two shares can vary. Give more sources a weight.")

    parts = {}
    for key, names in sorted(sources.items()):
        share = sum(present[name] for name in names)
        ratios = {name: present[name] / share for name in names}
        epochs = {name: sizes[name].tokens / ratios[name] for name in names}
        most = min(1, *(_cap(mixture, name) * epochs[name] / tokens for name in names))
        total = sum(sizes[name].tokens for name in names)
        parts[key] = Part(ratios, share, total, min(epochs.values()), most)
    if (filled := sum(part.most for part in parts.values())) < 1:
        raise GrainmixError(
            f'by its "max_epochs" and "stop", the mixture holds only {amount(filled * tokens)} of '
            f"the {amount(tokens)} tokens. Allow more epochs, or lower --target-tokens."
        )
    return Target(mixture.to_dict(), mixture.folder, tokens, parts), sizes, warnings


def _cap(mixture: Mixture, name: str) -> float:
    if moves_weights(mixture):  # the first shares then do not tell the epochs
        return math.inf
    uncapped = 1 if mixture.stop == "first_exhausted" else math.inf
    return mixture.entries[name].max_epochs or uncapped


def _present(mixture: Mixture, sizes: Mapping[str, Size]) -> dict[str, float]:
    """Each source's share of the tokens at the start, whatever the mixture's weights count."""
    opened = {name: size.opened for name, size in sizes.items() if size.opened}
    mixture = with_unit_of(mixture, opened) if mixture.unit == "by_format" else mixture
    kept = {n: sizes[n].kept if n in sizes else 0 for n in mixture.needed()}
    counts = {name: 1 if count is None else count for name, count in kept.items()}
    shares = {name: float(share) for name, share in mixture.shares(0, counts).items()}
    if not mixture.counts_tokens:
        if moves_weights(mixture):
            raise GrainmixError(
                "the schedule's weights count records, and the runs' weights will count tokens. "
                'Set "unit": "tokens", and write all weights as shares of tokens.'
            )
        for name in shares:
            if not (records := sizes[name].records):
                raise GrainmixError(
                    f"no files tell how long the records of {quote(name)} are. Correct its path, "
                    'or give weights with "unit": "tokens".'
                )
            delivered = records - sum(sizes[name].left_out.values())
            shares[name] *= sizes[name].tokens / max(delivered, 1)
    return {name: share / sum(shares.values()) for name, share in shares.items()}
