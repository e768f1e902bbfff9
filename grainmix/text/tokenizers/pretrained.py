"""Loading a tokenizer from a file, a folder or the hub."""

import base64
import json
import os
import re
from typing import Any

from grainmix.errors import GrainmixError, printable, quote
from grainmix.extras import Extra
from grainmix.recipe.text import expand, read_text
from grainmix.storage import fs
from grainmix.text.tokenizers.interface import Tokenizer
from grainmix.text.tokenizers.libraries import (
    HuggingFaceTokenizer,
    SentencePieceTokenizer,
    TiktokenTokenizer,
)

_CONFIGS = ("special_tokens_map.json", "tokenizer_config.json")
_TEMPLATE = "chat_template.jinja"
_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_MODELS = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
_HUB_NAME = re.compile(r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\S+))?")
_CHOICES = (
    'Give "bytes", a tokenizer.json, a SentencePiece model, Llama 3\'s tokenizer.model, their '
    "folder or a hub name."
)

_RANKS = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")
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


def load_pretrained(given: str | os.PathLike[str]) -> Tokenizer:
    """Loads a file or folder if one has this name, and otherwise tries the Hugging Face hub."""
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
    return tokenizer


def _load(path: str) -> Tokenizer:
    if fs.is_folder(path):
        if not (models := [name for name in _MODELS if fs.exists(os.path.join(path, name))]):
            raise FileNotFoundError("it holds no tokenizer.json and no SentencePiece model")
        path = os.path.join(path, models[0])
    if not (data := fs.read_bytes(path)):
        raise ValueError("the file is empty")
    if _RANKS.match(data):
        return _llama3(data)
    if not path.endswith(".json") and not data.startswith(b"{"):
        return _sentencepiece(data, path)
    return HuggingFaceTokenizer(data, _config(os.path.dirname(path)))


def _config(folder: str) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for name in _CONFIGS:
        if fs.exists(file := os.path.join(folder, name)):
            try:
                config |= json.loads(read_text(file))
            except json.JSONDecodeError as error:
                raise ValueError(f"{name} is not valid JSON: {error}") from None
    files = {"default": _TEMPLATE, "tool_use": _TOOL_TEMPLATE}
    paths = {key: os.path.join(folder, name) for key, name in files.items()}
    if fs.exists(paths["default"]):
        config["chat_template"] = {key: read_text(p) for key, p in paths.items() if fs.exists(p)}
    return config


def _sentencepiece(model: bytes, path: str) -> Tokenizer:
    """Warns if the model's ids differ from the file's, as in XLM-R and other fairseq models."""
    tokenizer = SentencePieceTokenizer(model)
    if fs.exists(beside := os.path.join(os.path.dirname(path), _MODELS[0])):
        vocabulary = json.loads(fs.read_bytes(beside))["model"]["vocab"]
        if isinstance(vocabulary, list):
            vocabulary = {piece: number for number, (piece, _) in enumerate(vocabulary)}
        if any(vocabulary.get(piece, n) != n for n, piece in enumerate(tokenizer.pieces(1000))):
            tokenizer.warnings = (
                f"gives other ids than {printable(beside)}, which has those of the model. Give "
                "that file, or its folder.",
            )
    elif os.path.basename(path) == _MODELS[-1]:
        tokenizer.warnings = (
            "may not give the model's ids: those of XLM-R, mBART and NLLB are one higher. Give "
            "the model's tokenizer.json.",
        )
    return tokenizer


def _llama3(data: bytes) -> Tokenizer:
    """A tiktoken file holds only ranks, so the rest is taken to be as in Llama 3."""
    tiktoken = Extra("tiktoken", "tiktoken", "A tiktoken file")
    lines = (line.split() for line in data.splitlines() if line)
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    special = {f"<|{name}|>": n for n, name in enumerate(_LLAMA3_SPECIAL, len(ranks))}
    tokenizer = TiktokenTokenizer(
        tiktoken.Encoding(
            "llama3", pat_str=_LLAMA3_WORDS, mergeable_ranks=ranks, special_tokens=special
        )
    )
    if len(ranks) != _LLAMA3_RANKS:
        tokenizer.warnings = (
            f"is read as Llama 3's, and has {len(ranks):,} tokens in place of {_LLAMA3_RANKS:,}. "
            "For another model, give its tokenizer.json or a tiktoken.Encoding.",
        )
    return tokenizer


def _download(repo: str, revision: str | None) -> str:
    """The folder in the hub's own cache, with the tokenizer's files and no weights."""
    hub = Extra("huggingface_hub", "tokenizers", f"Tokenizer {quote(repo)}, which is no file,")
    silent = Extra("huggingface_hub.utils", "tokenizers", "A hub name").tqdm

    class Silent(silent):  # type: ignore[misc, valid-type]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "disable": True})

    patterns = [*_MODELS, *_CONFIGS, _TEMPLATE, _TOOL_TEMPLATE]
    try:
        folder = hub.snapshot_download(
            repo, revision=revision, allow_patterns=patterns, tqdm_class=Silent
        )
    except Exception as error:
        first = re.split(r"\.\s|\n", str(error).strip(), maxsplit=1)[0]
        raise OSError(f"it is no file or folder here, and the hub says: {first}") from error
    return str(folder)
