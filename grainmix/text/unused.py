"""Refusing a record of which a part would be left out, unless the source allows that."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from grainmix.errors import quote
from grainmix.formats.records import BadRecord
from grainmix.text.fields import Unusable

MEDIA = ("images", "image", "videos", "video", "audios", "audio")
BESIDE_IDS = frozenset(
    (
        *MEDIA,
        *("pixel_values", "pixel_values_videos", "image_grid_thw", "video_grid_thw"),
        *("input_features", "input_values", "multi_modal_inputs"),
        *("mask", "response_mask", "action_mask", "prompt_mask", "answer_start_idx"),
    )
)
"""The fields that a model needs with its ids, and masks whose meaning differs between tools."""


class Unused(NamedTuple):
    """A part of a record that would have no effect on training."""

    name: str
    """What the source's `allow_unused` calls the part."""
    cause: str
    remedy: str
    is_stray: bool = False
    """Whether this is a flaw of one record, which may be skipped, and not of the whole source."""


Report = Callable[[Unused], object]


class LeftOut(Unusable):
    """A source is set up in a way that leaves out a part of its records."""


def refuse(allowed: Collection[str], unused: Unused) -> None:
    """Raises unless `allowed`, which is the source's `allow_unused`, names the part."""
    if unused.name not in allowed:
        line = f'"allow_unused": [{", ".join(map(quote, [*allowed, unused.name]))}]'
        kind = BadRecord if unused.is_stray else LeftOut
        raise kind(f"{unused.cause}. {unused.remedy}, or give the source {line}.")


def has_value(value: Any) -> bool:
    """Whether a field holds anything. An empty list may be stored as JSON text."""
    if isinstance(value, str | bytes):
        return value.strip() not in ("", "[]", "{}", "null", b"", b"[]", b"{}", b"null")
    if isinstance(value, list | tuple | Mapping):
        return len(value) > 0
    return value.size > 0 if isinstance(value, np.ndarray) else value is not None


def as_flag(value: Any) -> bool | None:
    """True or false as any format stores it, or None for another value."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list) and len(value) == 1:  # as in a tf.train.Example
        value = value[0]
    if isinstance(value, str | bytes):
        word = value.decode(errors="replace") if isinstance(value, bytes) else value
        return {"true": True, "false": False}.get(word.lower())
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else None


def check_beside_ids(
    record: Mapping[str, Any], named: Collection[str | None], report: Report
) -> None:
    """Reports the fields of `BESIDE_IDS` that a record of token ids has."""
    for key in sorted(BESIDE_IDS.intersection(record).difference(named)):
        if has_value(record[key]):
            cause = f"it has {quote(key)} beside its ids, which would be left out"
            remedy = "Read whole records with mix() and no tokenizer"
            if "mask" in key or key == "answer_start_idx":
                remedy = 'Store the mask as "loss_mask", with 1 at each token that carries loss'
            report(Unused(key, cause, remedy))


def check_wanted(record: Mapping[str, Any], named: Collection[str | None], report: Report) -> None:
    """Reports an answer that KTO data marks as unwanted."""
    for key in ("kto_tag", "label"):
        if key in record and key not in named and as_flag(record[key]) is False:
            cause = f"its {quote(key)} marks the answer as undesirable"
            remedy = f'Keep the good answers with "filter": [[{quote(key)}, "==", true]]'
            # A label of 0 may be a class, and skipping would then lose that whole class.
            report(Unused(key, cause, remedy, is_stray=key == "kto_tag" or record[key] is False))
