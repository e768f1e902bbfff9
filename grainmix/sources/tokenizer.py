"""What grainmix asks of a tokenizer, and how one is chosen."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from grainmix.errors import GrainmixError, quote
from grainmix.sources.records import Ids
from grainmix.state.model import digest_of

TokenizerLike = str | os.PathLike[str] | Callable[[list[str]], Any]

_PROBE = ["The quick brown fox, 12345.\n", "def f(x):\n\treturn x  # naïve 数据"]


class Tokenizer:
    """Turns many texts into ids at once. It must pickle, to reach worker processes."""

    identity: str
    """Equal for tokenizers that give equal ids, wherever they were loaded from."""
    name: str | None = None
    """What `load_tokenizer` needs to load it again."""
    bos: int | None = None
    eos: int | None = None
    threaded: bool = False
    """Whether `encode` frees the GIL, so that it pays to run it beside the packer."""

    def encode(self, texts: list[str]) -> list[Ids]:
        """The ids of each text, without BOS or EOS."""
        raise NotImplementedError

    def decode(self, ids: Sequence[int]) -> str | None:
        """The text of `ids`, or None if this tokenizer cannot tell."""
        return None


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of UTF-8, 256 is BOS and 257 is EOS."""

    identity = name = "bytes"
    bos, eos = 256, 257

    def encode(self, texts: list[str]) -> list[Ids]:
        return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(int(i) for i in ids if 0 <= i < 256).decode(errors="replace")


class CallableTokenizer(Tokenizer):
    """A user's function from a list of texts to a list of lists of ids."""

    def __init__(self, function: Callable[[list[str]], Any]) -> None:
        self._function = function
        self.identity = f"callable:{digest_of([ids.tolist() for ids in self.encode(_PROBE)])}"

    def encode(self, texts: list[str]) -> list[Ids]:
        return [np.asarray(ids, np.int32) for ids in self._function(texts)]


def load_tokenizer(tokenizer: TokenizerLike | None) -> Tokenizer | None:
    if tokenizer is None or isinstance(tokenizer, Tokenizer):
        return tokenizer
    if callable(tokenizer):
        return CallableTokenizer(tokenizer)
    if tokenizer == "bytes":
        return ByteTokenizer()
    raise GrainmixError(f'tokenizer {quote(tokenizer)} is not known. Use "bytes" or a callable.')
