"""Loading a tokenizer from a file, a folder or the hub."""

import json
import os
import re
from typing import Any

from grainmix.errors import GrainmixError, printable, quote
from grainmix.extras import Extra
from grainmix.recipe.text import read_text
from grainmix.storage import fs
from grainmix.storage.paths import expand
from grainmix.text.tokenizers.huggingface import HuggingFaceTokenizer
from grainmix.text.tokenizers.interface import Tokenizer
from grainmix.text.tokenizers.sentencepiece import FAIRSEQ_NAME, from_model_file
from grainmix.text.tokenizers.tiktoken import from_ranks_file

_CONFIGS = ("special_tokens_map.json", "tokenizer_config.json")
_TEMPLATE = "chat_template.jinja"
_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_MODELS = ("tokenizer.json", "tokenizer.model", "spiece.model", FAIRSEQ_NAME)
_HUB_NAME = re.compile(r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\S+))?")
_CHOICES = (
    'Give "bytes", a tokenizer.json, a SentencePiece model, Llama 3\'s tokenizer.model, their '
    "folder or a hub name."
)

_RANKS = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")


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
        return from_ranks_file(data, path)
    if not path.endswith(".json") and not data.startswith(b"{"):
        return from_model_file(data, path)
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
