"""How the keys of a group, and those at the top of a mixture, reach the sources below."""

import itertools
from collections.abc import Mapping
from typing import Any

from grainmix.recipe.conditions import Condition
from grainmix.recipe.source import Source, SourceKeys

INHERITED = frozenset(SourceKeys.model_fields) - {"max_epochs"}
"""The keys that pass down here. `tree.walk` passes down `max_epochs`, which null does not clear."""

_ANSWERS = {"prompt", "completion", "chosen", "rejected"}
_RIVALS = {
    "path": {"data"},
    "data": {"path"},
    "field": _ANSWERS | {"messages"},
    "messages": _ANSWERS | {"field"},
    "prompt": {"field", "messages"},
    "completion": {"field", "messages", "chosen", "rejected"},
    "chosen": {"field", "messages", "completion"},
    "rejected": {"field", "messages", "completion"},
}
"""For a key that an entry sets, the keys from above that cannot stand beside it."""

Alternatives = tuple[tuple[Condition, ...], ...]


def completed(top: SourceKeys, members: Mapping[str, Source]) -> dict[str, Source]:
    """Every source under `members`, with the keys that it takes from its groups and from `top`."""
    found: dict[str, tuple[Source, dict[str, Any]]] = {}

    def visit(owner: str, entry: SourceKeys, below: Mapping[str, Source], above: Any) -> None:
        keys = _merged(above, entry, owner)
        for name, member in below.items():
            if member.sources is None:
                found[name] = member, _merged(keys, member, None)
            else:
                visit(name, member, member.sources, keys)

    visit("", top, members, {})
    leaves = {name: own.model_copy(update=keys) for name, (own, keys) in found.items()}
    # Without such a source, a key for chats is a mistake.
    if any(leaf.has_answers or leaf.prompt for leaf in leaves.values()):
        for name, (own, keys) in found.items():
            idle = leaves[name].misplaced_keys() - own.model_fields_set
            leaves[name] = own.model_copy(update={k: keys[k] for k in keys.keys() - idle})
    return leaves


def _merged(above: Mapping[str, Any], entry: SourceKeys, owner: str | None) -> dict[str, Any]:
    """The keys of `entry` over those from `above`. `owner` names the entry if it is no source."""
    own = {key: getattr(entry, key) for key in entry.model_fields_set & INHERITED}
    rivals = {rival for key in own if own[key] is not None for rival in _RIVALS.get(key, ())}
    keys = {key: value for key, value in above.items() if key not in rivals} | own
    if entry.exclude or "exclude" in above:
        excludes = (one if owner is None else one.owned_by(owner) for one in entry.exclude)
        keys["exclude"] = (*excludes, *above.get("exclude", ()))
    if "filter" in above:
        keys["filter"] = _both(above["filter"], entry.filter)
    return keys


def _both(first: Alternatives, second: Alternatives) -> Alternatives:
    """The filter that passes a record if both filters do."""
    if not (first and second):
        return first or second
    return tuple(one + other for one, other in itertools.product(first, second))
