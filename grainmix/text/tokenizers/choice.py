"""Choosing the tokenizer that `tokenizer=` names, and the built-in tokenizer of bytes."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from grainmix.errors import GrainmixError, quote
from grainmix.formats.records import Ids
from grainmix.text.chat.template import ChatTemplate
from grainmix.text.tokenizers import objects, pretrained
from grainmix.text.tokenizers.interface import Tokenizer

log = logging.getLogger("grainmix")

TokenizerLike = str | os.PathLike[str] | Callable[[list[str]], Any] | object
"""Also a tokenizer object of Transformers, `tokenizers`, tiktoken or SentencePiece."""

_PLAIN_CHAT = (
    "<|bos|>{% for m in messages %}{{ m.role }}: {{ m.content }}<|eos|>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
_FULL_CHAT = _PLAIN_CHAT.replace(
    "<|bos|>", "<|bos|>{% if tools %}tools: {{ tools | tojson }}<|eos|>\n{% endif %}"
).replace(
    "{{ m.content }}",
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}",
)


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of UTF-8, 256 is BOS and 257 is EOS."""

    identity = name = "bytes"
    bos, eos = 256, 257
    names: Mapping[str, str] = {"bos_token": "<|bos|>", "eos_token": "<|eos|>"}
    special = ("<|bos|>", "<|eos|>")
    chat = ChatTemplate(_FULL_CHAT, names, special, saved_as=_PLAIN_CHAT)
    starts_with_space = False

    def encode(self, texts: list[str]) -> list[Ids]:
        return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts]

    def encode_chat(self, texts: list[str]) -> list[Ids]:
        # UTF-8 never holds the bytes 254 and 255, so they can stand in for BOS and EOS.
        marked = (
            text.encode().replace(b"<|bos|>", b"\xfe").replace(b"<|eos|>", b"\xff")
            for text in texts
        )
        arrays = (np.frombuffer(data, np.uint8).astype(np.int32) for data in marked)
        return [np.where(ids < 254, ids, ids + 2) for ids in arrays]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(int(i) for i in ids if 0 <= i < 256).decode(errors="replace")

    def label(self, number: int) -> str | None:
        return None if number < 256 else {256: "<|bos|>", 257: "<|eos|>"}.get(number, f"<{number}>")


def load_tokenizer(tokenizer: TokenizerLike | None) -> Tokenizer | None:
    if tokenizer is None or isinstance(tokenizer, Tokenizer):
        return tokenizer
    if isinstance(tokenizer, str | os.PathLike):
        loaded = ByteTokenizer() if tokenizer == "bytes" else pretrained.load_pretrained(tokenizer)
    elif known := objects.from_library(tokenizer):
        loaded = known
    elif callable(tokenizer):
        return objects.CallableTokenizer(tokenizer)
    else:
        kind = type(tokenizer)
        name = f"{kind.__module__.partition('.')[0]}.{kind.__name__}".removeprefix("builtins.")
        raise GrainmixError(
            f'the tokenizer, of type {name}, is not "bytes", a file, a hub name or a callable. '
            "Give one of those, or a tokenizer of Transformers, tiktoken or SentencePiece, or a "
            "tokenizers.Tokenizer before its compile()."
        )
    if loaded.eos is None:
        remedy = 'Name an "eos_token" in its tokenizer_config.json'
        loaded.warnings += (f"has no EOS, so none is added. {remedy}.",)
    who = f"tokenizer {quote(loaded.name)}" if loaded.name else "the tokenizer"
    loaded.warnings = tuple(f"{who} {warning}" for warning in loaded.warnings)
    for warning in loaded.warnings:
        log.warning("%s", warning)
    return loaded
