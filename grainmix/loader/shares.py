"""Checking what a trainer hands to the iterator: the shares of `set_shares`, and `extra`."""

import json
import math
from collections.abc import Mapping
from typing import Any

from grainmix.errors import GrainmixError, listing, printable, quote, shown, suggest
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.values import canonical_name, parse_weight


def checked_shares(shares: Any, mixture: Mixture, step: int, tokens: int) -> dict[str, float]:
    """The shares above 0. Sources may be left out only if the shares given make up the whole."""
    if shares is None:
        return {}
    if not isinstance(shares, Mapping):
        raise GrainmixError(f"set_shares() was given {shown(shares)}. Give {{source: share}}.")
    found = {}
    for typed, share in shares.items():
        name = canonical_name(typed)
        if name in mixture.groups:
            members = listing(mixture.groups[name])
            raise GrainmixError(f"{quote(name)} is a group. Give shares to its sources: {members}.")
        if name not in mixture.leaves:
            hint = suggest(name, mixture.leaves)
            raise GrainmixError(f"no source is named {quote(name)}. {hint}")
        try:
            found[name] = float(parse_weight(share))
        except ValueError as error:
            raise GrainmixError(f"the share of {quote(name)}: {error}") from None
    total = sum(found.values())
    if not total:
        raise GrainmixError("every share is 0. Give one above 0, or None to use the weights.")
    if len(found) < len(mixture.leaves) and not math.isclose(total, 1, rel_tol=1e-3):
        weighted = mixture.with_fixed_shares({}).shares(step, tokens=tokens)
        if missing := weighted.keys() - found.keys():
            raise GrainmixError(
                f"the shares sum to {total:.4g} and leave out {listing(sorted(missing))}, which "
                "would get none. Name every source, or give shares that sum to 1."
            )
    return {name: share for name, share in found.items() if share}


def extra_text(extra: Any) -> str:
    """`extra` as JSON text, refused unless a resume would give back equal values."""
    try:
        if not isinstance(extra, dict):
            raise TypeError(f"it is a {type(extra).__name__}")
        text = json.dumps(extra)
        _check_keys(extra)
    except (TypeError, ValueError, RecursionError) as error:
        raise GrainmixError(
            f"extra cannot be saved as a JSON object ({printable(error)}). Use only dicts with "
            "string keys, lists, strings and numbers, and convert arrays with .tolist()."
        ) from None
    return text if extra else ""


def _check_keys(value: Any) -> None:
    if isinstance(value, dict):
        if odd := [key for key in value if not isinstance(key, str)]:
            raise TypeError(f"the key {shown(odd[0])} would come back as a string")
        value = list(value.values())
    for part in value if isinstance(value, list | tuple) else ():
        _check_keys(part)
