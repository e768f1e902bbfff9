"""Mixtures written as flat lists of weights and paths: MaxText's string, Megatron's blends.

Neither names its sources, so each path is its own name. That survives reordering.
"""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from grainmix import credentials
from grainmix.errors import GrainmixError, listing, quote, shown, suggest
from grainmix.recipe.text import Document, Place, located

SPLITS = ("train", "valid", "test")
Sources = dict[str, dict[str, Any]]

_COMMENT = re.compile(r"(?<!\S)#.*")
_PREFIX = re.compile(r'(?!//|/\*|[{\[])(?=[^/]*/|.*(_document|_sentence|\.bin|\.idx)$)[^"]*')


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
    """Whether `fields` has only splits, each with a list, a string or null."""
    return (
        "train" in fields
        and all(key in SPLITS for key in fields)
        and all(value is None or isinstance(value, str | list) for value in fields.values())
    )


def splits_of(fields: Mapping[str, Any]) -> list[str]:
    """The splits of a manifest that have data."""
    return [split for split, blend in fields.items() if blend is not None]


def from_manifest(document: Document, origin: str, split: str | None) -> Document:
    """The long form of one split, which has weights and paths, flat or in pairs, or bare paths."""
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
    numbered = [
        (part, lines.get((split, at)) or lines.get((split,)))
        for at, item in enumerate(items)
        for part in (item if isinstance(item, list) and len(item) == 2 else [item])
    ]
    return _from_items(numbered, where)


def is_weighted_blend(text: str) -> bool:
    """Whether a string begins like Megatron's `0.3 a 0.7 b`, and is not MaxText's `2024 a*,1`."""
    return _begins_with_weight(text.split()) and not {",", ";"} & set(text)


def _begins_with_weight(words: Sequence[str]) -> bool:
    return len(words) > 1 and _is_number(words[0])


def is_blend(text: str) -> bool:
    """Whether the text of a file is a blend, with weights or as a list of prefixes."""
    words = _COMMENT.sub("", text).split()
    return _begins_with_weight(words) or (bool(words) and all(map(_PREFIX.fullmatch, words)))


def from_blend(text: str, origin: str) -> Document:
    """The long form of a blend in text, where `#` starts a comment."""
    lines = enumerate(_COMMENT.sub("", text).split("\n"), 1)
    return _from_items([(word, number) for number, line in lines for word in line.split()], origin)


def split_slices(shares: str) -> list[str | None]:
    """The `slice` of each split, or None for an empty one, from Megatron's "99,1,0".

    Raises:
        ValueError: The text is no list of shares.
    """
    try:
        ratios = [Fraction(part) for part in shares.split(",")]
        ends = [
            float(100 * end / sum(ratios)) for end in itertools.accumulate([Fraction(), *ratios])
        ]
    except ZeroDivisionError as error:
        raise ValueError(shares) from error
    if min(ratios) < 0:
        raise ValueError(shares)
    bounds = [f"{end:.9f}".rstrip("0").rstrip(".") + "%" for end in ends]
    return [f"{a}:{b}" if a != b else None for a, b in itertools.pairwise(bounds)]


def _from_items(numbered: Sequence[tuple[Any, int | None]], where: str) -> Document:
    """Takes alternating weights and paths, or bare paths, each with its line if that is known."""
    items = [item for item, _ in numbered]
    if odd := [item for item in items if not isinstance(item, str) and not _is_number(item)]:
        raise GrainmixError(f"{where}: {shown(odd[0])} is no weight and no path. Remove it.")
    numbers = [_is_number(item) for item in items]
    width = 1 + any(numbers)
    if width == 2 and numbers != [True, False] * (len(items) // 2):
        wrong = next((at for at, is_weight in enumerate(numbers) if is_weight == at % 2), -1)
        line = f", from line {numbered[wrong][1]} on" if numbered[wrong][1] else ""
        raise GrainmixError(
            f"{where}: [{listing(items)}] is neither all paths nor pairs of a weight and a path"
            f"{line}. Put one weight before each path, and write a path that looks like a number "
            'as "./1".'
        )
    weights = items[::2] if width == 2 else [None] * len(items)
    sources = _named(zip(items[width - 1 :: width], weights, strict=True), where)
    places: dict[Place, int] = {
        ("sources", name): first_line
        for name, (_, first_line) in zip(sources, numbered[::width], strict=True)
        if first_line
    }
    # Megatron's weights count samples of a fixed length, and Megatron-Bridge's count JSONL rows.
    unit = {"unit": "by_format"} if width == 2 else {}
    return Document({"sources": sources, **unit}, places)


def _is_number(item: Any) -> bool:
    try:
        float(item.strip().removesuffix("%") if isinstance(item, str) else item)
    except (TypeError, ValueError, OverflowError):
        return False
    return not isinstance(item, bool)


def _named(pairs: Iterable[tuple[str, Any]], where: str) -> Sources:
    sources: Sources = {}
    for path, weight in pairs:
        if (name := credentials.public(path.strip())) in sources:
            raise GrainmixError(f"{where} lists {quote(name)} twice. Add its weights together.")
        sources[name] = {"path": path.strip(), "weight": weight}
    return sources
