"""The rules of a mixture that span several of its entries."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction

from grainmix.errors import listing, quote, suggest
from grainmix.limits import MAX_SOURCES
from grainmix.recipe.schedule import ScheduleEntry, check_order
from grainmix.recipe.source import Source, is_stream
from grainmix.recipe.text import Place
from grainmix.recipe.tree import Node, Switch, walk
from grainmix.recipe.validation import Invalid
from grainmix.recipe.values import TOO_MANY, Percent

Entries = Mapping[str, Node]


def check_tree(sources: Mapping[str, Source], entries: Entries, by_tokens: bool) -> None:
    """Checks the names and the siblings. `by_tokens` is whether the weights count tokens."""
    for entry in walk(sources, (), None):
        if entries[entry.name].place != entry.place:
            raise Invalid("the name is used twice, groups included. Rename one.", *entry.place)
    if sum(entry.source.sources is None for entry in entries.values()) > MAX_SOURCES:
        raise Invalid(TOO_MANY)
    _check_siblings(sources, (), by_tokens)
    for entry in entries.values():
        if entry.source.sources is not None:
            _check_siblings(entry.source.sources, entry.place, by_tokens)


def misread_shares(
    given: Mapping[str, float], entries: Entries, shares: Callable[[], Mapping[str, Fraction]]
) -> str | None:
    """What is wrong if the `given` weights look like shares of the whole, and give other `shares`.

    They look like that if they name sources of several groups and no group, and either sum to 1
    or leave no source out. Weights that sum to 1 within each group do not.
    """
    totals: dict[tuple[str, ...], float] = defaultdict(float)
    for name, weight in given.items():
        totals[entries[name].groups] += weight
    total = sum(totals.values())
    if len(totals) < 2 or not total or any(entries[name].source.sources for name in given):
        return None
    got = shares()
    if all(map(_is_one, totals.values())) or not (_is_one(total) or got.keys() <= given.keys()):
        return None
    ratios = {n: float(got.get(n, 0)) * total / weight for n, weight in given.items() if weight}
    if ratios[name := min(ratios, key=ratios.__getitem__)] > 0.999:
        return None
    groups = dict.fromkeys(group for place in totals for group in place)
    sums = (f"{quote(g)}: {sum(t for p, t in totals.items() if g in p):.6g}" for g in groups)
    return (
        "gives what look like shares of the whole, but a weight is relative to its siblings "
        f"in a group: {quote(name)} would get {float(got.get(name, 0)):.3g}, not "
        f"{given[name] / total:.3g}. Weigh the groups too. For these shares, add {listing(sums)}."
    )


def _is_one(total: float) -> bool:
    return math.isclose(total, 1, rel_tol=1e-3)


def check_leaf(entry: Node, source: Source) -> None:
    """Checks a source that has the mixture's defaults filled in."""
    if source.path is None and source.data is None and source.tokens is None:
        raise Invalid('has no "path". Add one, or "sources" to make it a group.', *entry.place)
    try:
        source.check_fields()
    except Invalid as error:
        raise Invalid(str(error), *entry.place, *error.place) from None
    if source.mask_repeats and source.chosen is not None:
        cause = "does not apply to preference pairs. Set it to false on this source."
        raise Invalid(cause, *entry.place, "mask_repeats")
    if source.slice and source.new_files == "adopt":
        cause = 'would move when files are adopted. Use "exclude", or "new_files": "ignore".'
        raise Invalid(cause, *entry.place, "slice")
    if source.sample and source.new_files == "adopt":
        cause = 'would be drawn anew when files are adopted. Give the source "new_files": "ignore".'
        raise Invalid(cause, *entry.place, "sample")
    if is_stream(source.data):
        if any(not one.key for one in source.lists):
            cause = 'records of a stream have no fixed places. Add a "key", and list its values.'
            raise Invalid(cause, *entry.place, "exclude")
        needs_size = {
            "has no weight": source.weight is None,
            'has a "slice"': source.slice,
            'has a "sample"': source.sample,
            'has "attributes"': source.attributes,
            'has a "holdout" other than 0': source.holdout,
            'has a "max_epochs" that is not whole': (entry.max_epochs or 0) % 1,
        }
        if fault := next((fault for fault, found in needs_size.items() if found), None):
            remedy = 'Give it a "weight"' if source.weight is None else "Leave that out"
            cause = f"{fault}, which needs a size that a stream does not tell. {remedy}."
            raise Invalid(cause, *entry.place)


def check_schedule(schedule: Sequence[ScheduleEntry], entries: Entries) -> None:
    check_order(schedule)
    for index, entry in enumerate(schedule):
        for name in entry.weights:
            place = ("schedule", index, "weights", name)
            if name not in entries:
                raise Invalid(
                    f"no source is named {quote(name)}. {suggest(name, entries)} If you have split "
                    "it, make it a group of its parts. If you have removed it, keep it and give it "
                    "weight 0 in a later entry.",
                    *place,
                )
            if entries[name].source.weight is None:
                raise Invalid("has no weight to change. Give it and its siblings one.", *place)
    _check_percent_signs(schedule, entries)


def check_replacements(
    schedule: Sequence[ScheduleEntry], spelled_out: Sequence[ScheduleEntry], entries: Entries
) -> None:
    """Checks that each entry with `replace` has just the sources that it names."""
    weights = {name: node.source.weight for name, node in entries.items()}
    for index, (entry, full) in enumerate(zip(schedule, spelled_out, strict=True)):
        if bare := [name for name in full.weights if weights[name] is None]:
            cause = (
                f"cannot drop {quote(bare[0])}, which has no weight. Give it and its siblings one."
            )
            raise Invalid(cause, "schedule", index, "replace")
        weights |= full.weights
        for name in (name for name, weight in entry.weights.items() if weight and entry.replace):
            for group in entries[name].groups:
                if weights[group] == 0 and group not in entry.weights:
                    cause = f"its group {quote(group)} has weight 0 by then. Name the group too."
                    raise Invalid(cause, "schedule", index, "weights", name)


def _check_siblings(members: Mapping[str, Source], place: Place, by_tokens: bool) -> None:
    if not members:
        raise Invalid("lists no sources. Add one.", *place)
    bare = [name for name, source in members.items() if source.weight is None]
    if 0 < len(bare) < len(members):
        raise Invalid(
            f"has no weight, unlike {listing(sorted(members.keys() - bare), 3)}. "
            "Give weights to all siblings or to none.",
            *(*place, "sources", bare[0]),
        )
    if len(bare) > 1 and by_tokens:
        raise Invalid(
            f"{listing(bare, 3)} have no weights, and record counts cannot stand in for weights "
            "of tokens. Give each a weight, or list their paths in one source.",
            *place,
        )


def _check_percent_signs(schedule: Sequence[ScheduleEntry], entries: Entries) -> None:
    siblings: dict[Place, list[tuple[float, Place]]] = defaultdict(list)
    for entry in entries.values():
        if weight := entry.source.weight:
            siblings[entry.place[:-1]].append((weight, (*entry.place, "weight")))
    for index, change in enumerate(schedule):
        for name, weight in sorted(change.weights.items()):
            place = ("schedule", index, "weights", name)
            siblings[entries[name].place[:-1]].append((weight, place))
    for weights in siblings.values():
        if any(isinstance(weight, Percent) for weight, _ in weights):
            for weight, at in weights:
                if weight > 1 and not isinstance(weight, Percent):
                    raise Invalid(
                        f"some weights have a percent sign and {weight:g} has none, so its size is "
                        "in doubt. Use the sign on all siblings or on none.",
                        *at,
                    )


def check_some_share(first: str, present: set[str], switches: Iterable[Switch]) -> None:
    """Checks that some source has a share at every step. `present` have a share at step 0."""
    if not present:
        raise Invalid("every weight is 0. Give at least one above 0.", "sources", first)
    for switch in switches:
        present.difference_update(switch.present)
        present.update(name for name, has_share in switch.present.items() if has_share)
        if not present:
            raise Invalid("leaves every weight at 0. Keep one above 0.", "schedule", switch.number)
