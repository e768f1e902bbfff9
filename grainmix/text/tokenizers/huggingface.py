"""Hugging Face's tokenizers: a `tokenizer.json`, and the objects of Transformers."""

import copy
import functools
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from grainmix.errors import GrainmixError, listing, quote
from grainmix.extras import Extra
from grainmix.formats.records import Ids
from grainmix.state.fingerprint import digest_of
from grainmix.text.tokenizers.builtin import CallableTokenizer
from grainmix.text.tokenizers.interface import PROBE, USUAL_NAMES, Tokenizer

_MAY_BE_EOS = re.compile(r"(?i)(?<![a-z])(end|eos|eot|eod)")


class HuggingFaceTokenizer(Tokenizer):
    """A `tokenizer.json`, with the special tokens and the chat template of its config."""

    threaded = True

    def __init__(self, definition: bytes | str, config: dict[str, Any]) -> None:
        spec = json.loads(definition)
        spec.update(padding=None, truncation=None)
        if spec["model"].get("dropout"):
            spec["model"]["dropout"] = None
        self._json = json.dumps(spec)
        special = [t["content"] for t in spec.get("added_tokens") or () if t.get("special")]
        engine = _engine(self._json)

        # Whatever the post-processor puts around a text is its BOS and EOS, as BERT's is.
        bare, wrapped = (engine.encode("a", add_special_tokens=add).ids for add in (False, True))
        added = {"bos_token": wrapped[:1], "eos_token": wrapped[-1:]}
        names = {key: _content(value) for key, value in config.items() if key.endswith("_token")}
        for key, usual in USUAL_NAMES.items():
            found = [engine.id_to_token(i) for i in added[key] if i not in bare]
            names.setdefault(key, next(iter(found + [t for t in usual if t in special]), None))
        self.bos, self.eos = (engine.token_to_id(names[key] or "") for key in USUAL_NAMES)

        if "eos_token" not in config and self.eos is None:
            _check_no_eos(special)

        self.names = {key: name for key, name in names.items() if name}
        self.special = tuple(special)
        self.vocab_size = max(engine.get_vocab().values(), default=-1) + 1
        self.chat = self.template(config.get("chat_template"))
        self.identity = f"huggingface:{digest_of([_what_decides_ids(spec), self.bos, self.eos])}"

    def encode(self, texts: list[str]) -> list[Ids]:
        engine = _engine(self._json)
        if hasattr(engine, "encode_batch_fast"):  # before tokenizers 1.0
            encodings = engine.encode_batch_fast(texts, add_special_tokens=False)
            return [np.array(encoding.ids, np.int32) for encoding in encodings]
        encodings = engine.encode_batch(texts, add_special_tokens=False)
        return [np.from_dlpack(encoding.ids_dlpack).astype(np.int32) for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        engine = _engine(self._json)
        known = [int(i) for i in ids if i >= 0 and engine.id_to_token(int(i)) is not None]
        return str(engine.decode(known, skip_special_tokens=False))

    def label(self, number: int) -> str | None:
        return f"<{number}>" if _engine(self._json).id_to_token(number) is None else None


class _SlowTokenizer(Tokenizer):
    """A tokenizer of Transformers that is written in Python."""

    def __init__(self, given: Any) -> None:
        self._given = given
        self._function = CallableTokenizer(functools.partial(given, add_special_tokens=False))
        self.vocab_size = max([len(given) - 1, *given.added_tokens_decoder]) + 1
        self.bos, self.eos = given.bos_token_id, given.eos_token_id
        self.names = {k: v for k, v in given.special_tokens_map.items() if isinstance(v, str)}
        added = [str(token) for token in given.added_tokens_decoder.values() if token.special]
        self.special = tuple(dict.fromkeys([*given.all_special_tokens, *added]))

    def encode(self, texts: list[str]) -> list[Ids]:
        return self._function.encode(texts)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._given.decode([int(i) for i in ids if 0 <= i < len(self._given)]))


def from_transformers(given: Any) -> Tokenizer:
    """Wraps a tokenizer or a processor of Transformers."""
    template = given.chat_template
    if not hasattr(given, "special_tokens_map"):  # a processor, which holds the tokenizer
        given = given.tokenizer
    config = {"bos_token": None, "eos_token": None, **given.special_tokens_map}
    tokenizer: Tokenizer
    if hasattr(given, "backend_tokenizer"):
        tokenizer = HuggingFaceTokenizer(given.backend_tokenizer.to_str(), config)
    else:
        tokenizer = _SlowTokenizer(given)
    tokenizer.chat = tokenizer.template(template or given.chat_template)
    tokenizer.is_object = True
    # Checkpoints identify such an object as they do a function: by its ids for two sample texts.
    tokenizer.identity = f"callable:{digest_of(given(PROBE)['input_ids'])}"
    return tokenizer


@functools.lru_cache(maxsize=8)
def _engine(definition: str) -> Any:
    """The library's object. It is built once in each process, so that our tokenizers pickle."""
    tokenizers = Extra("tokenizers", "tokenizers", "A Hugging Face tokenizer")
    engine = tokenizers.Tokenizer.from_str(definition)
    return engine.compile() if hasattr(engine, "compile") else engine


def _check_no_eos(special: list[str]) -> None:
    """Refuses a tokenizer that seems to have an EOS, when nothing says which token that is."""
    if ends := list(filter(_MAY_BE_EOS.search, special)):
        raise GrainmixError(
            f"the tokenizer does not say which token is its EOS. It may be {listing(ends, 3)}. "
            f'Put {{"eos_token": {quote(ends[0])}}} in a tokenizer_config.json beside its '
            "tokenizer.json, or null in place of the token to add no EOS."
        )


def _content(token: Any) -> str | None:
    """A config gives a token as text, or as a dict that holds it."""
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) and content else None


def _what_decides_ids(spec: dict[str, Any]) -> Any:
    model = copy.copy(spec["model"])
    if merges := model.get("merges"):  # stored in either of two ways
        model["merges"] = [pair if isinstance(pair, str) else " ".join(pair) for pair in merges]
    ignored = {"version", "padding", "truncation", "post_processor", "decoder"}
    return {**{key: spec[key] for key in spec.keys() - ignored}, "model": model}
