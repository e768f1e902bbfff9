"""What grainmix asks of a tokenizer."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from grainmix.formats.records import Ids
from grainmix.text.chat.template import ChatTemplate

PROBE = ["The quick brown fox, 12345.\n", "def f(x):\n\treturn x  # naïve 数据"]
"""Sample texts, whose ids are part of the identity of some tokenizers."""

USUAL_NAMES = {
    "bos_token": ("<s>", "<bos>", "<|begin_of_text|>", "<|endoftext|>"),
    "eos_token": ("</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>"),
}


class Tokenizer:
    """Turns many texts into ids at once. It must pickle, to reach worker processes."""

    identity: str
    """Equal for tokenizers that give equal ids, wherever they were loaded from."""
    name: str | None = None
    """What `load_tokenizer` needs to load it again."""
    vocab_size: int | None = None
    """One more than the highest id, added tokens included. None if that is not known."""
    bos: int | None = None
    eos: int | None = None
    names: Mapping[str, str] = {}
    """The text of special tokens, by the names that templates use, such as `eos_token`."""
    special: tuple[str, ...] = ()
    """The text of every special token."""
    chat: ChatTemplate | None = None
    is_object: bool = False
    """Whether this wraps a Transformers object. Version 0.1 added no BOS or EOS for those."""
    threaded: bool = False
    """Whether `encode` releases the GIL, and so is worth running in a background thread."""

    def encode(self, texts: list[str]) -> list[Ids]:
        """The ids of each text, without BOS or EOS."""
        raise NotImplementedError

    def encode_chat(self, texts: list[str]) -> list[Ids]:
        """Like `encode`, for texts that spell out special tokens, as a chat template's do."""
        return self.encode(texts)

    def decode(self, ids: Sequence[int]) -> str | None:
        """The text of `ids`, or None if this tokenizer cannot tell."""
        return None

    def label(self, number: int) -> str | None:
        """What to show a person for an id that `decode` leaves out."""
        return None

    def template(self, given: Any) -> ChatTemplate | None:
        """A chat template that writes this tokenizer's special tokens.

        Args:
            given: As in a config: one template, or several by name, in a list or a dict.
        """
        if isinstance(given, list):
            given = {entry["name"]: entry["template"] for entry in given}
        named = given if isinstance(given, dict) else {"default": given}
        if not named.get("default"):
            return None
        for_tools = self.template(named.get("tool_use"))
        return ChatTemplate(named["default"], self.names, self.special, for_tools)

    @functools.cached_property
    def starts_with_space(self) -> bool:
        """Whether the tokenizer puts a space before every text, as SentencePiece does."""
        first, second = self.encode(["a", "b"])
        return self.decode([*first, *second]) not in (None, "ab")
