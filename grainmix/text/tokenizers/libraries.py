"""The tokenizers of three libraries: Hugging Face's `tokenizers`, SentencePiece and tiktoken."""

import copy
import functools
import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from grainmix.extras import Extra
from grainmix.formats.records import Ids
from grainmix.state.fingerprint import digest_of
from grainmix.text.chat.template import ChatTemplate
from grainmix.text.tokenizers.interface import PROBE, Tokenizer

_USUAL = {
    "bos_token": ("<s>", "<bos>", "<|begin_of_text|>", "<|endoftext|>"),
    "eos_token": ("</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>"),
}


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
        engine = _hugging_face(self._json)

        # Whatever the post-processor puts around a text is its BOS and EOS, as BERT's is.
        bare, wrapped = (engine.encode("a", add_special_tokens=add).ids for add in (False, True))
        added = {"bos_token": wrapped[:1], "eos_token": wrapped[-1:]}
        names = {key: _content(value) for key, value in config.items() if key.endswith("_token")}
        for key, usual in _USUAL.items():
            found = [engine.id_to_token(i) for i in added[key] if i not in bare]
            names.setdefault(key, next(iter(found + [t for t in usual if t in special]), None))
        self.bos, self.eos = (engine.token_to_id(names[key] or "") for key in _USUAL)

        self.names = {key: name for key, name in names.items() if name}
        self.special = tuple(special)
        self.chat = configured_template(self, config.get("chat_template"))
        self.identity = f"huggingface:{digest_of([_what_decides_ids(spec), self.bos, self.eos])}"

    def encode(self, texts: list[str]) -> list[Ids]:
        engine = _hugging_face(self._json)
        if hasattr(engine, "encode_batch_fast"):  # before tokenizers 1.0
            encodings = engine.encode_batch_fast(texts, add_special_tokens=False)
            return [np.array(encoding.ids, np.int32) for encoding in encodings]
        encodings = engine.encode_batch(texts, add_special_tokens=False)
        return [np.from_dlpack(encoding.ids_dlpack).astype(np.int32) for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        engine = _hugging_face(self._json)
        known = [int(i) for i in ids if i >= 0 and engine.id_to_token(int(i)) is not None]
        return str(engine.decode(known, skip_special_tokens=False))

    def label(self, number: int) -> str | None:
        return f"<{number}>" if _hugging_face(self._json).id_to_token(number) is None else None


class SentencePieceTokenizer(Tokenizer):
    """A SentencePiece model. Its special tokens are its control pieces."""

    threaded = True

    def __init__(self, model: bytes) -> None:
        self._model = model
        engine = _sentencepiece(model)
        self.bos, self.eos = (i if i >= 0 else None for i in (engine.bos_id(), engine.eos_id()))
        controls = filter(engine.is_control, range(engine.vocab_size()))
        self._controls = {engine.id_to_piece(number): number for number in controls}
        self.special = tuple(self._controls)
        named = zip(_USUAL, (self.bos, self.eos), strict=True)
        self.names = {key: engine.id_to_piece(n) for key, n in named if n is not None}
        self.identity = f"sentencepiece:{hashlib.sha256(model).hexdigest()[:16]}"

    def encode(self, texts: list[str]) -> list[Ids]:
        return list(_sentencepiece(self._model).encode(texts, return_type="numpy"))

    def encode_chat(self, texts: list[str]) -> list[Ids]:
        # SentencePiece never turns text into a control piece, so those are split out first.
        pattern = re.compile(f"({self.template('').special_pattern.pattern})")
        splits = [pattern.split(text) for text in texts]
        plain = iter(self.encode([text for split in splits for text in split[::2]]))
        return [
            np.concatenate(
                [[self._controls[text]] if k % 2 else next(plain) for k, text in enumerate(split)]
            ).astype(np.int32)
            for split in splits
        ]

    def decode(self, ids: Sequence[int]) -> str:
        engine = _sentencepiece(self._model)
        return str(engine.decode([int(i) for i in ids if 0 <= i < engine.vocab_size()]))

    def label(self, number: int) -> str | None:
        if number >= (engine := _sentencepiece(self._model)).vocab_size():
            return f"<{number}>"
        return str(engine.id_to_piece(number)) if engine.is_control(number) else None

    def pieces(self, count: int) -> list[str]:
        """The first pieces of the vocabulary."""
        engine = _sentencepiece(self._model)
        return list(map(engine.id_to_piece, range(min(count, engine.vocab_size()))))


class TiktokenTokenizer(Tokenizer):
    """A `tiktoken.Encoding`. As is usual with it, plain text never gives a special token."""

    threaded = True

    def __init__(self, encoding: Any) -> None:
        self._encoding = encoding
        self.special = tuple(sorted(encoding.special_tokens_set))
        numbers = {token: encoding.encode_single_token(token) for token in self.special}
        found = {key: [t for t in usual if t in numbers] for key, usual in _USUAL.items()}
        self.names = {key: tokens[0] for key, tokens in found.items() if tokens}
        self.bos, self.eos = (numbers.get(self.names.get(key, "")) for key in _USUAL)
        ranked = sorted(encoding.token_byte_values(), key=encoding.encode_single_token)
        vocabulary = hashlib.sha256(b"\0".join(ranked)).hexdigest()
        samples = [ids.tolist() for ids in self.encode(PROBE)]
        self.identity = f"tiktoken:{digest_of([vocabulary, numbers, samples])}"

    def encode(self, texts: list[str]) -> list[Ids]:
        return self._encode(texts, set())

    def encode_chat(self, texts: list[str]) -> list[Ids]:
        return self._encode(texts, "all")

    def decode(self, ids: Sequence[int]) -> str:
        pieces = []
        for number in ids:
            try:
                pieces.append(self._encoding.decode_single_token_bytes(int(number)))
            except (KeyError, OverflowError):
                pieces.append(b"<%d>" % number)
        return b"".join(pieces).decode(errors="replace")

    def _encode(self, texts: list[str], allowed: Any) -> list[Ids]:
        encode = functools.partial(
            self._encoding.encode, allowed_special=allowed, disallowed_special=()
        )
        return [np.array(encode(text), np.int32) for text in texts]


def configured_template(tokenizer: Tokenizer, given: Any) -> ChatTemplate | None:
    """A config holds one template, or several by name, in a list or a dict."""
    if isinstance(given, list):
        given = {entry["name"]: entry["template"] for entry in given}
    named = given if isinstance(given, dict) else {"default": given}
    if not named.get("default"):
        return None
    return tokenizer.template(named["default"], named.get("tool_use"))


# Our tokenizers hold only their definitions, so that they pickle. These caches build the library's
# object once in each process, however many sources use it.
@functools.lru_cache(maxsize=8)
def _hugging_face(definition: str) -> Any:
    tokenizers = Extra("tokenizers", "tokenizers", "A Hugging Face tokenizer")
    engine = tokenizers.Tokenizer.from_str(definition)
    return engine.compile() if hasattr(engine, "compile") else engine


@functools.lru_cache(maxsize=8)
def _sentencepiece(model: bytes) -> Any:
    sentencepiece = Extra("sentencepiece", "sentencepiece", "A SentencePiece model")
    return sentencepiece.SentencePieceProcessor(model_proto=model)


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
