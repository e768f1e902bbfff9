"""Tokenizing all the records of a load together, with bad records isolated."""

from typing import Any

from grainmix.errors import GrainmixError, printable
from grainmix.formats.records import BadRecord, Fault
from grainmix.text.answers import PairDraft
from grainmix.text.chat.rendering import Chat
from grainmix.text.encode import Completion, Encoder
from grainmix.text.fields import NO_TOKENIZER
from grainmix.text.pairs import pair_of
from grainmix.text.reading import Reading

_TEXT = (str, Completion, Chat)


def tokenize(values: list[Any], reading: Reading) -> None:
    """Replaces each text and draft among `values` with its tokens, or with a `Fault`."""
    pairs = {at: value for at, value in enumerate(values) if type(value) is PairDraft}
    answers: list[Any] = [answer for pair in pairs.values() for answer in pair[:2]]
    _encode(answers, reading)
    if reading.wants_tokens:
        _encode(values, reading)
    for (at, draft), *both in zip(pairs.items(), answers[::2], answers[1::2], strict=True):
        faults = [answer for answer in both if type(answer) is Fault]
        values[at] = faults[0] if faults else _pair(both, draft.has_prompt)


def _pair(answers: list[Any], has_prompt: bool) -> Any:
    try:
        return pair_of(answers[0], answers[1], has_prompt)
    except BadRecord as error:
        return Fault(str(error), skippable=True)


def _encode(values: list[Any], reading: Reading) -> None:
    places = [at for at, value in enumerate(values) if isinstance(value, _TEXT)]
    if reading.tokenizer is None or not places:
        results: list[Any] = [Fault(NO_TOKENIZER, skippable=False)] * len(places)
    else:
        encoder = Encoder(reading.tokenizer, reading.add_bos, reading.add_eos)
        try:
            results = encoder.encode([values[at] for at in places])
        except Exception:
            results = [_encode_alone(encoder, values[at]) for at in places]
    for at, result in zip(places, results, strict=True):
        values[at] = result


def _encode_alone(encoder: Encoder, value: Any) -> Any:
    """Retries one record after its batch failed, so that only the faulty record is lost."""
    try:
        return encoder.encode([value])[0]
    except GrainmixError as error:
        return Fault(str(error), False, error.__cause__)
    except Exception as error:
        cause = f"{type(error).__name__}: {printable(error)}"
        return Fault(f"the tokenizer failed with {cause}. Mend the record.", True, error)
