"""Tokenizers that a user gives as Python objects: functions, and those of other libraries."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from grainmix.errors import GrainmixError, printable, shown
from grainmix.formats.records import BadRecord, Ids
from grainmix.state.fingerprint import digest_of
from grainmix.text.fields import as_ids
from grainmix.text.tokenizers import libraries
from grainmix.text.tokenizers.interface import PROBE, Tokenizer

_CONTRACT = "It must take a list of texts and give a list of ids for each."


class CallableTokenizer(Tokenizer):
    """A user's function from a list of texts to a list of lists of ids."""

    def __init__(self, function: Callable[[list[str]], Any]) -> None:
        self._function = function
        together = [ids.tolist() for ids in self.encode(list(PROBE))]
        if together != [self.encode([text])[0].tolist() for text in PROBE]:
            raise GrainmixError(
                "the tokenizer gives a text different ids alone and in a batch. Switch off its "
                "padding and any sampling."
            )
        self.identity = f"callable:{digest_of(together)}"

    def encode(self, texts: list[str]) -> list[Ids]:
        try:
            given = self._function(texts)
            results = list(given["input_ids"] if isinstance(given, Mapping) else given)
            encoded = [as_ids(getattr(ids, "ids", ids), "") for ids in results]
        except BadRecord:
            raise GrainmixError(f"the tokenizer gave {shown(results)}. {_CONTRACT}") from None
        except Exception as error:
            cause = f"{type(error).__name__}: {printable(error)}"
            raise GrainmixError(f"the tokenizer failed with {cause}. {_CONTRACT}") from error
        if len(encoded) != len(texts):
            counts = f"{len(encoded):,} results for {len(texts):,} texts"
            raise GrainmixError(f"the tokenizer gave {counts}. {_CONTRACT}")
        return encoded


def from_library(given: Any) -> Tokenizer | None:
    """Wraps an object of a known library, recognised by its methods to avoid any import."""
    if hasattr(given, "apply_chat_template"):
        return _from_transformers(given)
    if hasattr(given, "to_str"):
        return libraries.HuggingFaceTokenizer(given.to_str(), {})
    if hasattr(given, "encode_ordinary"):
        return libraries.TiktokenTokenizer(given)
    if hasattr(given, "serialized_model_proto"):
        return libraries.SentencePieceTokenizer(given.serialized_model_proto())
    return None


def _from_transformers(given: Any) -> Tokenizer:
    template = given.chat_template
    if not hasattr(given, "special_tokens_map"):  # a processor, which holds the tokenizer
        given = given.tokenizer
    config = {"bos_token": None, "eos_token": None, **given.special_tokens_map}
    tokenizer: Tokenizer
    if hasattr(given, "backend_tokenizer"):
        tokenizer = libraries.HuggingFaceTokenizer(given.backend_tokenizer.to_str(), config)
    else:
        tokenizer = _SlowTokenizer(given)
    tokenizer.chat = libraries.configured_template(tokenizer, template or given.chat_template)
    tokenizer.is_object = True
    # Checkpoints identify such an object as they do a function: by its ids for two sample texts.
    tokenizer.identity = f"callable:{digest_of(given(PROBE)['input_ids'])}"
    return tokenizer


class _SlowTokenizer(Tokenizer):
    """A tokenizer of Transformers that is written in Python."""

    def __init__(self, given: Any) -> None:
        self._given = given
        self._function = CallableTokenizer(functools.partial(given, add_special_tokens=False))
        self.bos, self.eos = given.bos_token_id, given.eos_token_id
        self.names = {k: v for k, v in given.special_tokens_map.items() if isinstance(v, str)}
        added = [str(token) for token in given.added_tokens_decoder.values() if token.special]
        self.special = tuple(dict.fromkeys([*given.all_special_tokens, *added]))

    def encode(self, texts: list[str]) -> list[Ids]:
        return self._function.encode(texts)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._given.decode([int(i) for i in ids if 0 <= i < len(self._given)]))
