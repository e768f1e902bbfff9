"""The flags with which fine-tuning tools switch loss on or off, for a turn or a part of one."""

import itertools
from collections.abc import Mapping
from typing import Any

from grainmix.errors import quote, shown
from grainmix.formats.records import BadRecord
from grainmix.text.fields import from_json
from grainmix.text.unused import Report, Unused, as_flag

Piece = tuple[str, bool | None]
"""A stretch of a message's text, and its flag if it has one."""

PIECES = "grainmix_pieces"
"""The key under which a message has the pieces of each of its texts that has flags inside."""

_ANY_TURN = ("train", "training", "trainable", "loss_weight", "masked")
"""Axolotl, LLaMA-Factory and torchtune train on a user's turn too, if these say so."""
_FLAGS = frozenset((*_ANY_TURN, "weight", "loss", "loss_scale", "loss_mask", "step_loss_mask"))
_DETAILS = ("train_detail", "training_detail")


def flag_of(part: Mapping[str, Any]) -> bool | None:
    """Whether a turn or a part of one carries loss, or None if it does not say."""
    if _FLAGS.isdisjoint(part):
        return None
    flags = _flags(part)
    return all(flags.values()) if flags else None


def is_trained(message: Mapping[str, Any], report: Report) -> bool:
    """Whether any of a message carries loss."""
    flag, is_answer = flag_of(message), message["role"] == "assistant"
    if is_answer and "mask" in message:
        cause = 'a turn has "mask", which may switch loss either on or off'
        report(Unused("mask", cause, 'Give the turn a "weight" of 0 or 1 in its place'))
    if flag and not is_answer and (keys := _flags(message).keys()).isdisjoint(_ANY_TURN):
        for key in sorted(keys - {"step_loss_mask"}):  # in slime, 1 is the same as no flag
            cause = f"{quote(key)} asks for loss on a turn of role {quote(message['role'])}"
            report(Unused(key, cause, 'Give the turn "train": true if that is meant'))
        flag = None
    default = is_answer if flag is None else flag
    if flag is False or PIECES not in message:
        return default
    texts = {key: [(message.get(key), None)] for key in ("content", "reasoning_content")}
    pieces = itertools.chain(*(texts | message[PIECES]).values())
    has_calls = default and "tool_calls" in message
    return has_calls or any(default if on is None else on for text, on in pieces if text)


def unflagged_have_loss(message: Mapping[str, Any]) -> bool:
    """For a message with loss: whether the pieces that have no flag of their own carry loss."""
    return message["role"] == "assistant" or not _flags(message).keys().isdisjoint(_ANY_TURN)


def detailed(message: Mapping[str, Any], text: str) -> list[Piece] | None:
    """The pieces of `text` by Axolotl's offsets, of which the last is inclusive."""
    key = next((key for key in _DETAILS if message.get(key)), None)
    if key is None:
        return None
    flags = [False] * len(text)
    try:
        for span in from_json(message[key], quote(key)):
            for at in range(len(text))[span["begin_offset"] : span["end_offset"] + 1]:
                flags[at] = flag_of(span) is not False
    except (LookupError, TypeError):
        raise BadRecord(
            f'a turn has {quote(key)} {shown(message[key])}. Give a list of "begin_offset", '
            '"end_offset" and "train".'
        ) from None
    runs = itertools.groupby(zip(text, flags, strict=True), lambda pair: pair[1])
    return [("".join(letter for letter, _ in run), on) for on, run in runs]


def _flags(part: Mapping[str, Any]) -> dict[str, bool]:
    """For each flag that is given, whether it asks for loss."""
    flags = {}
    for key, value in part.items():
        if key in _FLAGS and value is not None:
            if (flag := as_flag(value)) is None:
                raise BadRecord(
                    f"a turn has {quote(key)} {shown(value)}, and loss is on or off. Give 0 or 1."
                )
            flags[key] = not flag if key == "masked" else flag
    return flags
