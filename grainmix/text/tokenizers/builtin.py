"""The two tokenizers that need no library: bytes, and a user's function."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from grainmix.errors import GrainmixError, printable, shown
from grainmix.formats.records import BadRecord, Ids
from grainmix.state.fingerprint import digest_of
from grainmix.text.chat.template import ChatTemplate
from grainmix.text.fields import as_ids
from grainmix.text.tokenizers.interface import PROBE, Tokenizer

_CONTRACT = "It must take a list of texts and give a list of ids for each."
_BYTES_CHAT = (
    "<|bos|>{% if tools %}tools: {{ tools | tojson }}<|eos|>\n{% endif %}"
    "{% for m in messages %}{{ m.role }}: "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|eos|>\n"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of UTF-8, 256 is BOS and 257 is EOS."""

    identity = name = "bytes"
    bos, eos = 256, 257  # it belongs to no model, so it sets no `vocab_size` for stored ids
    names: Mapping[str, str] = {"bos_token": "<|bos|>", "eos_token": "<|eos|>"}
    special = ("<|bos|>", "<|eos|>")
    chat = ChatTemplate(_BYTES_CHAT, names, special, saved_as="b550492fbdd8a52c")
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
