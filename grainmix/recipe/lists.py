"""Mixtures written as flat lists of weights and paths: MaxText's string, Megatron's manifest.

Neither names its sources, so each path is its own name. That survives reordering.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from grainmix.errors import GrainmixError, listing, quote, shown, suggest
from grainmix.recipe.text import Document, Place, located

SPLITS = ("train", "valid", "test")
Sources = dict[str, dict[str, Any]]


def from_string(text: str) -> Sources:
    """The sources of `"a*,0.3;b*,0.7"`."""
    pairs: list[tuple[str, Any]] = []
    for part in filter(str.strip, text.split(";")):
        path, comma, weight = (piece.strip() for piece in part.partition(","))
        if not path or "," in weight:
            raise GrainmixError(
                f'mixture {quote(text)}: cannot read {quote(part)}. Write "path,0.3;path,0.7".'
            )
        pairs.append((path, weight if comma else None))
    return _named(pairs, f"mixture {quote(text)}")


def is_manifest(fields: Mapping[str, Any]) -> bool:
    """Whether `fields` has only splits, each with a flat list, a string or null."""
    return (
        "train" in fields
        and all(key in SPLITS for key in fields)
        and all(value is None or isinstance(value, str | list) for value in fields.values())
    )


def splits_of(fields: Mapping[str, Any]) -> list[str]:
    """The splits of a manifest that have data."""
    return [split for split, blend in fields.items() if blend is not None]


def from_manifest(document: Document, origin: str, split: str | None) -> Document:
    """The long form of one split, which has alternating weights and paths, or bare paths."""
    fields, lines = document
    splits = splits_of(fields)
    if "sources" in fields or any(isinstance(blend, Mapping) for blend in fields.values()):
        raise GrainmixError(f"{origin} is a mixture, not a manifest of splits. Give no split.")
    if split is None:
        raise GrainmixError(
            f"{origin} is a manifest of splits ({listing(splits)}). "
            'Choose one: load_mixture(path, split="train").'
        )
    if split not in splits:
        hint = suggest(split, map(str, splits)) if splits else "Add a list of paths for it."
        raise GrainmixError(f"{origin} has no data for split {quote(split)}. {hint}")
    where = f"{located(origin, lines, split)}: split {quote(split)}"
    items = fields[split].split() if isinstance(fields[split], str) else fields[split]
    if not items or not isinstance(items, list):
        raise GrainmixError(f"{where} lists no paths. Give a list or a string, or null.")
    if odd := [item for item in items if not isinstance(item, str) and not _is_number(item)]:
        raise GrainmixError(f"{where}: {shown(odd[0])} is no weight and no path. Remove it.")
    numbers = [_is_number(item) for item in items]
    width = 1 + any(numbers)
    if width == 2 and numbers != [True, False] * (len(items) // 2):
        raise GrainmixError(
            f"{where}: [{listing(items)}] is neither all paths nor pairs of a weight and a path. "
            'Put one weight before each path, and write a path that looks like a number as "./1".'
        )
    weights = items[::2] if width == 2 else [None] * len(items)
    sources = _named(zip(items[width - 1 :: width], weights, strict=True), where)
    places: dict[Place, int] = {
        ("sources", name): lines.get((split, at * width)) or lines[split,]
        for at, name in enumerate(sources)
        if lines
    }
    return Document({"sources": sources}, places)


def _is_number(item: Any) -> bool:
    try:
        float(item.strip().removesuffix("%") if isinstance(item, str) else item)
    except (TypeError, ValueError, OverflowError):
        return False
    return not isinstance(item, bool)


def _named(pairs: Iterable[tuple[str, Any]], where: str) -> Sources:
    sources: Sources = {}
    for path, weight in pairs:
        if (name := path.strip()) in sources:
            raise GrainmixError(f"{where} lists {quote(name)} twice. Add its weights together.")
        sources[name] = {"path": name, "weight": weight}
    return sources
