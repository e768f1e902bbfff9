"""Fitting a saved span to a record whose length has changed since the span was saved.

Some records come out longer or shorter than in the first release: a chat now shows its tool calls,
a text no longer gets a second BOS, and stored padding is removed.
"""

from grainmix.state.model import Run
from grainmix.text.decode import Decoder

_ENDS = 2
"""A BOS and an EOS."""


def refit(
    first: int, stop: int, length: int, decoder: Decoder, run: Run, is_split: bool
) -> tuple[int, int] | None:
    """The span still to deliver of a record that has `length` now. None if its data has changed."""
    tokenizer = decoder.reading.tokenizer
    if stop == length or (decoder.source.has_answers and not is_split and not first):
        return first, length
    if stop > length and (decoder.source.has_answers or decoder.has_padding):
        return min(first, length), length
    if stop > length:
        lost_ends = tokenizer is not None and stop - length <= _ENDS
        return (min(max(first - 1, 0), length), length) if lost_ends else None
    # A span that is not a number of full rows was not cut short, so it ran to the record's end.
    rows = {change.settings.seq_len or 1 for change in run.log}
    may_grow = decoder.source.has_answers or (tokenizer is not None and tokenizer.is_object)
    is_last = may_grow and length - stop <= _ENDS and all((stop - first) % row for row in rows)
    return first, length if is_last else stop
