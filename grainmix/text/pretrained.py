"""Tokenizers that are kept in files: Hugging Face's and SentencePiece's, here or on the hub."""

import copy
import functools
import hashlib
import json
import logging
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from grainmix.errors import GrainmixError, printable, quote, require
from grainmix.formats.records import Ids
from grainmix.recipe.text import expand, read_text
from grainmix.state.model import digest_of
from grainmix.storage import fs
from grainmix.text.chat import ChatTemplate
from grainmix.text.tokenizer import Tokenizer

log = logging.getLogger("grainmix")

_CONFIGS = ("special_tokens_map.json", "tokenizer_config.json")
_TEMPLATE = "chat_template.jinja"
_MODELS = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
_HUB_NAME = re.compile(r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\S+))?")
_USUAL = {
    "bos_token": ("<s>", "<bos>", "<|begin_of_text|>", "<|endoftext|>"),
    "eos_token": ("</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>"),
}
_CHOICES = 'Give "bytes", a tokenizer.json, a SentencePiece model, their folder or a hub name.'


class HuggingFaceTokenizer(Tokenizer):
    threaded = True

    def __init__(self, definition: bytes, config: dict[str, Any]) -> None:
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

        if isinstance(template := config.get("chat_template"), list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        if template:
            variables = {key: name for key, name in names.items() if name}
            self.chat = ChatTemplate(template, variables, tuple(special))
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


class SentencePieceTokenizer(Tokenizer):
    threaded = True

    def __init__(self, model: bytes) -> None:
        self._model = model
        engine = _sentencepiece(model)
        self.bos, self.eos = (i if i >= 0 else None for i in (engine.bos_id(), engine.eos_id()))
        self.identity = f"sentencepiece:{hashlib.sha256(model).hexdigest()[:16]}"

    def encode(self, texts: list[str]) -> list[Ids]:
        return list(_sentencepiece(self._model).encode(texts, return_type="numpy"))

    def decode(self, ids: Sequence[int]) -> str:
        engine = _sentencepiece(self._model)
        return str(engine.decode([int(i) for i in ids if 0 <= i < engine.vocab_size()]))


# A tokenizer holds only its definition. So it pickles, and a worker that is sent one with each of
# many sources builds it once.
@functools.lru_cache(maxsize=8)
def _hugging_face(definition: str) -> Any:
    tokenizers = require("tokenizers", "tokenizers", "A Hugging Face tokenizer")
    engine = tokenizers.Tokenizer.from_str(definition)
    return engine.compile() if hasattr(engine, "compile") else engine


@functools.lru_cache(maxsize=8)
def _sentencepiece(model: bytes) -> Any:
    sentencepiece = require("sentencepiece", "sentencepiece", "A SentencePiece model")
    return sentencepiece.SentencePieceProcessor(model_proto=model)


def load_pretrained(given: str | os.PathLike[str]) -> Tokenizer:
    """A name that is no file or folder here is looked for on the hub."""
    name = expand(given)
    try:
        hub = isinstance(given, str) and not name.endswith((".json", ".model"))
        if name and fs.exists(name):
            path = name = fs.absolute(name)
        elif hub and (match := _HUB_NAME.fullmatch(name)):
            path = _download(match["repo"], match["revision"])
        else:
            raise FileNotFoundError("there is no such file")
        tokenizer = _load(path)
    except GrainmixError:
        raise
    except Exception as error:  # the libraries raise anything, even a bare Exception
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise GrainmixError(
            f"tokenizer {quote(name)} cannot be loaded "
            f"({printable(' '.join(cause.split())[:300])}). {_CHOICES}"
        ) from error
    tokenizer.name = name
    if tokenizer.eos is None:
        log.warning(
            'tokenizer %s has no EOS, so none is added. Name an "eos_token" in a '
            "tokenizer_config.json beside it.",
            quote(name),
        )
    return tokenizer


def _load(path: str) -> Tokenizer:
    if fs.is_folder(path):
        if not (models := [name for name in _MODELS if fs.exists(os.path.join(path, name))]):
            raise FileNotFoundError("it holds no tokenizer.json and no SentencePiece model")
        path = os.path.join(path, models[0])
    if not (data := fs.read_bytes(path)):
        raise ValueError("the file is empty")
    if not path.endswith(".json") and not data.startswith(b"{"):
        return SentencePieceTokenizer(data)
    config: dict[str, Any] = {}
    for name in _CONFIGS:
        if fs.exists(file := os.path.join(os.path.dirname(path), name)):
            try:
                config |= json.loads(read_text(file))
            except json.JSONDecodeError as error:
                raise ValueError(f"{name} is not valid JSON: {error}") from None
    if fs.exists(file := os.path.join(os.path.dirname(path), _TEMPLATE)):
        config["chat_template"] = read_text(file)
    return HuggingFaceTokenizer(data, config)


def _download(repo: str, revision: str | None) -> str:
    """The folder in the hub's own cache, with the tokenizer's files and no weights."""
    hub = require("huggingface_hub", "tokenizers", f"Tokenizer {quote(repo)}, which is no file,")
    silent = require("huggingface_hub.utils", "tokenizers", "A hub name").tqdm

    class Silent(silent):  # type: ignore[misc, valid-type]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "disable": True})

    patterns = [*_MODELS, *_CONFIGS, _TEMPLATE]
    try:
        folder = hub.snapshot_download(
            repo, revision=revision, allow_patterns=patterns, tqdm_class=Silent
        )
    except Exception as error:
        first = re.split(r"\.\s|\n", str(error).strip(), maxsplit=1)[0]
        raise OSError(f"it is no file or folder here, and the hub says: {first}") from error
    return str(folder)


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
