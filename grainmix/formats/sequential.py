"""Streams that can save their place: Grain's, Hugging Face's, and any with `state_dict`."""

import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from grainmix.extras import Extra
from grainmix.formats.hashing import content_hash
from grainmix.storage.faults import Unreadable

_PROBES = (1, 128, 1024)
"""Records read before each trial of a resume. Some streams lose records only after a while."""


class Stream(NamedTuple):
    """One lane's records of one pass."""

    records: Iterator[Any]
    get_state: Callable[[], Any]


def open_stream(data: Any, lane: int, lanes: int, number: int, state: Any = None) -> Stream:
    """One lane's part of pass `number`, from its start or from a state that it gave."""
    if callable(data):
        records = data(lane, lanes)
        if state is not None:
            records.load_state_dict(state)
        return Stream(iter(records), records.state_dict)
    if hasattr(data, "state_dict"):
        split = Extra("datasets.distributed", "huggingface", "A Hugging Face stream")
        part = split.split_dataset_by_node(data, lane, lanes)
        part.set_epoch(number)
        if state is not None:
            part.load_state_dict(state)
        return Stream(iter(part), part.state_dict)
    whole = iter(data)
    if state is not None:
        whole.set_state(state)
    # A state is taken just after one of the lane's records, so the next is `lanes` further on.
    records = itertools.islice(whole, lane if state is None else lanes - 1, None, lanes)
    return Stream(records, whole.get_state)


def first_record(data: Any) -> Any:
    for record in open_stream(data, 0, 1, 0).records:
        return record
    raise Unreadable("is a stream with no records. Correct it, or give it weight 0.")


def check_resumes(data: Any) -> None:
    """Refuses a stream whose records after a restore differ from those of an unbroken read."""
    stream = open_stream(data, 0, 1, 0)
    for count in _PROBES:
        if len(list(itertools.islice(stream.records, count))) < count:
            return
        try:
            again = open_stream(data, 0, 1, 0, json.loads(json.dumps(stream.get_state())))
        except TypeError as error:
            raise Unreadable(f"is a stream whose state is not JSON ({error}). Mend it.") from None
        following = [list(itertools.islice(each.records, 4)) for each in (stream, again)]
        if content_hash(following[0]) != content_hash(following[1]):
            raise Unreadable(
                "is a stream that gives other records once its state is restored, as happens when "
                "a shuffle buffer is not saved. Shuffle only its shards, or use its files."
            )
