"""Tokenizing many texts, completions and chats at once, and placing their loss."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from grainmix.formats.records import Ids, Tokens
from grainmix.text.chat.escapes import BREAK
from grainmix.text.chat.rendering import Chat
from grainmix.text.tokenizers.interface import Tokenizer

_NO_IDS = np.zeros(0, np.int32)


class Completion(NamedTuple):
    """A prompt and its completion, as text."""

    prompt: str
    completion: str


@dataclass(frozen=True)
class Encoder:
    """Tokenizes texts, completions and chats, adding BOS and EOS and computing loss masks."""

    tokenizer: Tokenizer
    add_bos: bool
    add_eos: bool

    def encode(self, drafts: Sequence[str | Completion | Chat]) -> list[Any]:
        """The ids of each text, and `Tokens` for each completion and chat."""
        results: list[Any] = [None] * len(drafts)
        kinds: Any = ((str, self._texts), (Completion, self._completions), (Chat, self._chats))
        for kind, encode in kinds:
            if places := [at for at, draft in enumerate(drafts) if isinstance(draft, kind)]:
                for at, result in zip(places, encode([drafts[at] for at in places]), strict=True):
                    results[at] = result
        return results

    def _texts(self, texts: list[str]) -> list[Ids]:
        ends = self._ends(texts)
        encoded = self._encode(texts, [wrapped for _, _, wrapped in ends])
        return [
            np.concatenate((head, ids, tail)) if len(head) or len(tail) else ids
            for ids, (head, tail, _) in zip(encoded, ends, strict=True)
        ]

    def _completions(self, drafts: list[Completion]) -> list[Tokens]:
        """The prompt's text gets the tokens that it has alone, and the completion no space."""
        joined = [prompt + completion for prompt, completion in drafts]
        ends = self._ends(joined)
        wrapped = [flag for _, _, flag in ends]
        prompts = self._encode([draft.prompt for draft in drafts], wrapped)
        if may_merge := self.tokenizer.starts_with_space:
            wholes = self._encode(joined, wrapped)
            for at, (prompt, whole) in enumerate(zip(prompts, wholes, strict=True)):
                if shared(prompt, whole) < len(prompt):
                    wholes[at] = self._continued(prompt, drafts[at].completion, whole, wrapped[at])
        else:
            rests = self._encode([draft.completion for draft in drafts], wrapped)
            wholes = list(map(np.concatenate, zip(prompts, rests, strict=True)))
        records = []
        for prompt, whole, (head, tail, _) in zip(prompts, wholes, ends, strict=True):
            ids = np.concatenate((head, whole, tail))
            start = len(head) + (self._covered(prompt, whole)[0] if may_merge else len(prompt))
            records.append(Tokens(ids, np.arange(len(ids)) >= start))
        return records

    def _continued(self, prompt: Ids, completion: str, whole: Ids, wrapped: bool) -> Ids:
        """The prompt's own ids and then the completion's, if that gives the same text as `whole`.

        The completion is tokenized after a newline, which absorbs the tokenizer's leading space.
        """
        newline, rest = self._encode(["\n", "\n" + completion], [wrapped] * 2)
        apart: Ids = np.concatenate([prompt, rest[len(newline) :]])
        decode = self.tokenizer.decode
        return apart if decode(apart.tolist()) == decode(whole.tolist()) else whole

    def _ends(self, texts: list[str]) -> list[tuple[Ids, Ids, bool]]:
        """What to put before and after each text, and whether it spells a BOS or EOS itself."""
        tokenizer = self.tokenizer
        head, tail = (
            np.array([number] if add and number is not None else [], np.int32)
            for add, number in ((self.add_bos, tokenizer.bos), (self.add_eos, tokenizer.eos))
        )
        bos, eos = (tokenizer.names.get(key) or () for key in ("bos_token", "eos_token"))
        spelled = ((text.startswith(bos), text.rstrip().endswith(eos)) for text in texts)
        return [(_NO_IDS if b else head, _NO_IDS if e else tail, b or e) for b, e in spelled]

    def _encode(self, texts: list[str], wrapped: list[bool]) -> list[Ids]:
        """A `wrapped` text spells out its own BOS or EOS, so its special tokens are parsed."""
        if not any(wrapped):
            return self.tokenizer.encode(texts)
        plain = [text for text, flag in zip(texts, wrapped, strict=True) if not flag]
        spelled = iter(self.tokenizer.encode_chat(list(itertools.compress(texts, wrapped))))
        others = iter(self.tokenizer.encode(plain) if plain else ())
        return [next(spelled if flag else others) for flag in wrapped]

    def _chats(self, chats: list[Chat]) -> list[Tokens]:
        """Tokenizes each chat whole, as at inference. A token that straddles an edge has loss.

        An edge is found among the tokens by tokenizing the text up to it. That text starts at the
        special token before the edge, since tokens never merge across a special token.
        """
        encode = self._encode_rendered
        wholes = encode([chat.text for chat in chats])
        matches = [list(chat.template.special_pattern.finditer(chat.text)) for chat in chats]
        seen = sorted({match[0] for match in itertools.chain.from_iterable(matches)})
        alone = zip(seen, encode(seen) if seen else (), strict=True)
        numbers = {token: int(ids[0]) for token, ids in alone if len(ids) == 1}
        texts, offsets = [], []
        for chat, ids, found in zip(chats, wholes, matches, strict=True):
            expected = [numbers.get(match[0], -1) for match in found]
            is_special = (ids == np.array(list(set(expected)), np.int32)[:, None]).any(0)
            tokens = [0, *is_special.nonzero()[0].tolist()]
            agree = ids[tokens[1:]].tolist() == expected
            letters = [0, *(match.start() for match in found if agree)]
            for edge in itertools.chain.from_iterable(chat.spans):
                k = bisect.bisect_right(letters, edge) - 1
                texts.append(chat.text[letters[k] : edge])
                offsets.append(tokens[k])
        edges = zip(offsets, encode(texts) if texts else (), strict=True)
        records = []
        for chat, ids in zip(chats, wholes, strict=True):
            loss = np.zeros(len(ids), bool)
            for _, stop in chat.spans:
                (first, before), (last, through) = next(edges), next(edges)
                start = first + self._covered(before, ids[first:])[0]
                inside, reaching = self._covered(through, ids[last:])
                loss[start : last + (inside if stop in chat.muted else reaching)] = True
            records.append(Tokens(ids, loss))
        return records

    def _encode_rendered(self, texts: list[str]) -> list[Ids]:
        """The ids of a template's texts. No token spans a `BREAK`."""
        splits = [text.split(BREAK) for text in texts]
        firsts = self.tokenizer.encode_chat([split[0] for split in splits])
        return [
            np.concatenate([ids, *map(self._rest, split[1:])]) if len(split) > 1 else ids
            for ids, split in zip(firsts, splits, strict=True)
        ]

    def _rest(self, text: str) -> Ids:
        """The ids of text that follows on from other text, and so must gain no leading space."""
        for lead in ("a", "\n") if self.tokenizer.starts_with_space else ():
            alone, both = self.tokenizer.encode_chat([lead, lead + text])
            if shared(alone, both) == len(alone):
                return both[len(alone) :]
        return self.tokenizer.encode_chat([text])[0]

    def _covered(self, part: Ids, whole: Ids) -> tuple[int, int]:
        """How many tokens of a text lie inside its first part, and how many reach into that part.

        Args:
            part: The ids that the first part has when it is tokenized alone.
        """
        count, decode = shared(part, whole), self.tokenizer.decode
        if count == len(part) or (text := decode(part.tolist())) is None:
            return count, count
        while count < len(whole) and text.startswith(str(decode(whole[: count + 1].tolist()))):
            count += 1
        return count, count + (decode(whole[:count].tolist()) != text)


def shared(a: Ids, b: Ids) -> int:
    """How many ids two arrays have in common at their start."""
    size = min(len(a), len(b))
    if a[:size].tobytes() == b[:size].tobytes():  # the usual case, and much quicker
        return size
    return int((a[:size] != b[:size]).argmax())
