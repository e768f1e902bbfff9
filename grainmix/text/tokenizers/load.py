"""From whatever `tokenizer=` is given to a `Tokenizer`."""

import os
from collections.abc import Callable
from typing import Any

from grainmix.errors import GrainmixError
from grainmix.text.tokenizers.builtin import ByteTokenizer, CallableTokenizer
from grainmix.text.tokenizers.files import load_pretrained
from grainmix.text.tokenizers.huggingface import HuggingFaceTokenizer, from_transformers
from grainmix.text.tokenizers.interface import Tokenizer
from grainmix.text.tokenizers.sentencepiece import SentencePieceTokenizer
from grainmix.text.tokenizers.tiktoken import TiktokenTokenizer

TokenizerLike = str | os.PathLike[str] | Callable[[list[str]], Any] | object
"""Also a tokenizer object of Transformers, `tokenizers`, tiktoken or SentencePiece."""


def load_tokenizer(given: TokenizerLike | None) -> Tokenizer | None:
    """The object of a library is recognised by its methods, so that no library is imported."""
    if given is None or isinstance(given, Tokenizer):
        return given
    if isinstance(given, str | os.PathLike):
        return ByteTokenizer() if given == "bytes" else load_pretrained(given)
    if hasattr(given, "apply_chat_template"):
        return from_transformers(given)
    if hasattr(given, "to_str"):
        return HuggingFaceTokenizer(given.to_str(), {})
    if hasattr(given, "encode_ordinary"):
        return TiktokenTokenizer(given)
    if hasattr(given, "serialized_model_proto"):
        return SentencePieceTokenizer(given.serialized_model_proto())
    if callable(given):
        return CallableTokenizer(given)
    kind = type(given)
    name = f"{kind.__module__.partition('.')[0]}.{kind.__name__}".removeprefix("builtins.")
    raise GrainmixError(
        f'the tokenizer, of type {name}, is not "bytes", a file, a hub name or a callable. '
        "Give one of those, or a tokenizer of Transformers, tiktoken or SentencePiece, or a "
        "tokenizers.Tokenizer before its compile()."
    )
