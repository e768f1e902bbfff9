"""What grainmix asks of a tokenizer, and how one is chosen."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from grainmix.errors import GrainmixError, printable, shown
from grainmix.formats.records import BadRecord, Ids
from grainmix.state.model import digest_of
from grainmix.text.chat import ChatTemplate
from grainmix.text.fields import as_ids

TokenizerLike = str | os.PathLike[str] | Callable[[list[str]], Any]

_PROBE = ["The quick brown fox, 12345.\n", "def f(x):\n\treturn x  # naïve 数据"]
_CONTRACT = "It must take a list of texts and give a list of ids for each."


class Tokenizer:
    """Turns many texts into ids at once. It must pickle, to reach worker processes."""

    identity: str
    """Equal for tokenizers that give equal ids, wherever they were loaded from."""
    name: str | None = None
    """What `load_tokenizer` needs to load it again."""
    bos: int | None = None
    eos: int | None = None
    chat: ChatTemplate | None = None
    threaded: bool = False
    """Whether `encode` frees the GIL, so that it pays to run it beside the packer."""

    def encode(self, texts: list[str]) -> list[Ids]:
        """The ids of each text, without BOS or EOS."""
        raise NotImplementedError

    def encode_chat(self, texts: list[str]) -> list[Ids]:
        """The same for texts from the chat template, which spell out special tokens."""
        return self.encode(texts)

    def decode(self, ids: Sequence[int]) -> str | None:
        """The text of `ids`, or None if this tokenizer cannot tell."""
        return None


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of UTF-8, 256 is BOS and 257 is EOS."""

    identity = name = "bytes"
    bos, eos = 256, 257
    chat = ChatTemplate(
        "<|bos|>{% for m in messages %}{{ m.role }}: {{ m.content }}<|eos|>\n{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )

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


class CallableTokenizer(Tokenizer):
    """A user's function from a list of texts to a list of lists of ids."""

    def __init__(self, function: Callable[[list[str]], Any]) -> None:
        self._function = function
        together = [ids.tolist() for ids in self.encode(list(_PROBE))]
        if together != [self.encode([text])[0].tolist() for text in _PROBE]:
            raise GrainmixError(
                "the tokenizer gives a text other ids by itself than beside another text. Switch "
                "off its padding and any sampling."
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


def load_tokenizer(tokenizer: TokenizerLike | None) -> Tokenizer | None:
    if tokenizer is None or isinstance(tokenizer, Tokenizer):
        return tokenizer
    if callable(tokenizer):
        return CallableTokenizer(tokenizer)
    if not isinstance(tokenizer, str | os.PathLike):
        kind = type(tokenizer)
        name = f"{kind.__module__.partition('.')[0]}.{kind.__name__}".removeprefix("builtins.")
        remedy = "Give one of those."
        if name.startswith("tokenizers."):
            remedy = 'Call its save("tokenizer.json"), and give that file.'
        raise GrainmixError(
            f'the tokenizer, of type {name}, is not "bytes", a file, a hub name or a callable. '
            f"{remedy}"
        )
    if tokenizer == "bytes":
        return ByteTokenizer()
    from grainmix.text.pretrained import load_pretrained  # it builds on this module

    return load_pretrained(tokenizer)
