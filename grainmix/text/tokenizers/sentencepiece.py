"""SentencePiece models, and the check that a model file gives the ids of its language model."""

import functools
import hashlib
import json
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from grainmix.errors import GrainmixError, printable, quote
from grainmix.extras import Extra
from grainmix.formats.records import Ids
from grainmix.storage import fs
from grainmix.text.chat.template import any_of
from grainmix.text.tokenizers.interface import USUAL_NAMES, Tokenizer

FAIRSEQ_NAME = "sentencepiece.bpe.model"
_PIECES_COMPARED = 1000


class SentencePieceTokenizer(Tokenizer):
    """A SentencePiece model. Its special tokens are its control pieces."""

    threaded = True

    def __init__(self, model: bytes) -> None:
        self._model = model
        engine = _engine(model)
        self.bos, self.eos = (i if i >= 0 else None for i in (engine.bos_id(), engine.eos_id()))
        self.vocab_size = engine.vocab_size()
        controls = filter(engine.is_control, range(engine.vocab_size()))
        self._controls = {engine.id_to_piece(number): number for number in controls}
        self.special = tuple(self._controls)
        named = zip(USUAL_NAMES, (self.bos, self.eos), strict=True)
        self.names = {key: engine.id_to_piece(n) for key, n in named if n is not None}
        self.identity = f"sentencepiece:{hashlib.sha256(model).hexdigest()[:16]}"

    def encode(self, texts: list[str]) -> list[Ids]:
        return list(_engine(self._model).encode(texts, return_type="numpy"))

    def encode_chat(self, texts: list[str]) -> list[Ids]:
        # SentencePiece never turns text into a control piece, so those are split out first.
        pattern = re.compile(f"({any_of(self.special).pattern})")
        splits = [pattern.split(text) for text in texts]
        plain = iter(self.encode([text for split in splits for text in split[::2]]))
        return [
            np.concatenate(
                [[self._controls[text]] if k % 2 else next(plain) for k, text in enumerate(split)]
            ).astype(np.int32)
            for split in splits
        ]

    def decode(self, ids: Sequence[int]) -> str:
        engine = _engine(self._model)
        return str(engine.decode([int(i) for i in ids if 0 <= i < engine.vocab_size()]))

    def label(self, number: int) -> str | None:
        if number >= (engine := _engine(self._model)).vocab_size():
            return f"<{number}>"
        return str(engine.id_to_piece(number)) if engine.is_control(number) else None


def from_model_file(model: bytes, path: str) -> Tokenizer:
    """Refuses a file whose language model numbers the pieces otherwise, as those of fairseq do."""
    if cause := _other_ids(_engine(model), path):
        raise GrainmixError(
            f"tokenizer {quote(path)} gives other ids than its model: {cause}. Give the model's "
            "tokenizer.json, or its tokenizer from Transformers. For the ids of this file, pass "
            f"sentencepiece.SentencePieceProcessor({quote(path)})."
        )
    return SentencePieceTokenizer(model)


def _other_ids(engine: Any, path: str) -> str | None:
    """What shows that the language model has other ids than the file at `path`, if anything."""
    folder = os.path.dirname(path)
    for name in ("tokenizer.json", "vocab.json"):
        if fs.exists(beside := os.path.join(folder, name)):
            stored = json.loads(fs.read_bytes(beside))
            ids = stored["model"]["vocab"] if name == "tokenizer.json" else stored
            if isinstance(ids, list):
                ids = {piece: number for number, (piece, _) in enumerate(ids)}
            for own in range(min(_PIECES_COMPARED, engine.vocab_size())):
                if (other := ids.get(piece := engine.id_to_piece(own), own)) != own:
                    return f"{quote(piece)} is {own} here, and {other} in {printable(beside)}"
            return None
    if os.path.basename(path) == FAIRSEQ_NAME or fs.exists(os.path.join(folder, "dict.txt")):
        return "it is from fairseq, whose models, such as XLM-R, number the pieces anew"
    return None


@functools.lru_cache(maxsize=8)
def _engine(model: bytes) -> Any:
    """The library's object, which is built once in each process."""
    sentencepiece = Extra("sentencepiece", "sentencepiece", "A SentencePiece model")
    return sentencepiece.SentencePieceProcessor(model_proto=model)
