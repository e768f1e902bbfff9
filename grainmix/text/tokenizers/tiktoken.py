"""The encodings of tiktoken, and Llama 3's file of ranks."""

import base64
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from grainmix.errors import GrainmixError, quote
from grainmix.extras import Extra
from grainmix.formats.records import Ids
from grainmix.state.fingerprint import digest_of
from grainmix.text.tokenizers.interface import PROBE, USUAL_NAMES, Tokenizer

_LLAMA3_RANKS = 128_000
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_SPECIAL = (
    *("begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1"),
    *("finetune_right_pad_id", "reserved_special_token_2", "start_header_id", "end_header_id"),
    *("eom_id", "eot_id", "python_tag", *(f"reserved_special_token_{n}" for n in range(3, 248))),
)


class TiktokenTokenizer(Tokenizer):
    """A `tiktoken.Encoding`. As is usual with it, plain text never gives a special token."""

    threaded = True

    def __init__(self, encoding: Any) -> None:
        self._encoding, self.vocab_size = encoding, encoding.n_vocab
        self.special = tuple(sorted(encoding.special_tokens_set))
        numbers = {token: encoding.encode_single_token(token) for token in self.special}
        found = {key: [t for t in usual if t in numbers] for key, usual in USUAL_NAMES.items()}
        self.names = {key: tokens[0] for key, tokens in found.items() if tokens}
        self.bos, self.eos = (numbers.get(self.names.get(key, "")) for key in USUAL_NAMES)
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


def from_ranks_file(data: bytes, path: str) -> Tokenizer:
    """A tiktoken file holds only ranks. The pattern and special tokens are known for Llama 3."""
    tiktoken = Extra("tiktoken", "tiktoken", "A tiktoken file")
    lines = (line.split() for line in data.splitlines() if line)
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    if len(ranks) != _LLAMA3_RANKS:
        raise GrainmixError(
            f"tokenizer {quote(path)} has {len(ranks):,} ranks, not the {_LLAMA3_RANKS:,} of Llama "
            "3, and a tiktoken file holds neither its pattern nor its special tokens. Give the "
            "model's tokenizer.json, or pass a tiktoken.Encoding."
        )
    special = {f"<|{name}|>": n for n, name in enumerate(_LLAMA3_SPECIAL, len(ranks))}
    return TiktokenTokenizer(
        tiktoken.Encoding(
            "llama3", pat_str=_LLAMA3_WORDS, mergeable_ranks=ranks, special_tokens=special
        )
    )
