"""From anything that describes a mixture to a `Mixture`."""

import os
import re
from collections.abc import Mapping
from typing import Any

from grainmix import credentials
from grainmix.errors import GrainmixError, printable, quote, suggest
from grainmix.recipe import lists
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.source import holds_splits
from grainmix.recipe.text import Document, located, parse_json, read_text
from grainmix.storage.paths import expand

MixtureLike = Mixture | Mapping[str, Any] | str | os.PathLike[str]

OPTIONS = (
    "sources",
    "unit",
    "stop",
    "schedule",
    "max_epochs",
    "shuffle",
    "new_files",
    "holdout",
    "dtype",
)
"""The keys of the long form that the short form does not take for the name of a bare path."""

_JSON = (".json", ".jsonc", ".json5")
_DATA = re.compile(
    r"[*?\[]|://|/$|\.(array_?record|jsonl|ndjson|json\.|parquet|tfrecord|mds)[^/]*$"
    r"|\.(pq|bin|idx|npy|ds|arrows?|feather)$"
    # These are not read, and opening one as a source says what it is.
    r"|\.(pkl|pickle|pth?|safetensors|npz|[ct]sv|zip|tar|tgz|gz|h5|hdf5|avro|orc|db|sqlite3?)$",
    re.IGNORECASE,
)
_REMOTE_BLEND = re.compile(r"\w+://[^*,;\s]+\.txt")


def load_mixture(mixture: MixtureLike, *, split: str | None = None) -> Mixture:
    """Parses and validates a mixture, without opening its sources.

    Args:
        mixture: A JSON file in MaxText's form, the long form or Megatron's per-split form; a
            dict of the same shape; MaxText's string `"a*,0.3;b*,0.7"`; Megatron's
            `"0.3 a 0.7 b"`, as a string or in a text file; or the path of one source. A
            `Mixture` is returned as it is.
        split: The split to take from a Megatron manifest.

    Examples:
        >>> load_mixture("web/*,3;code/*,1").shares()
        {'code/*': Fraction(1, 4), 'web/*': Fraction(3, 4)}
    """
    if read := _read(mixture):
        return _from_document(*read, split)
    if split is not None:
        raise GrainmixError(f"split={split!r} needs a manifest of splits. Give one, or no split.")
    if isinstance(mixture, Mixture):
        return mixture
    assert not isinstance(mixture, Mapping)
    text = os.fspath(mixture)
    if _names_data(text):  # even with a comma in its name
        return Mixture.parse({"sources": {credentials.public(text): text}})
    if lists.is_weighted_blend(text):
        return Mixture.parse(lists.from_blend(text, f"mixture {quote(text)}").value)
    return Mixture.parse({"sources": lists.from_string(text)})


def load_splits(mixture: MixtureLike, only: str | None = None) -> dict[str, Mixture]:
    """The splits of a manifest. Any other mixture is one split, by default "train"."""
    read = _read(mixture)
    if not (read and lists.is_manifest(read[0].value)):
        return {only or lists.SPLITS[0]: load_mixture(mixture)}
    splits = [only] if only else lists.splits_of(read[0].value) or lists.SPLITS[:1]
    return {split: _from_document(*read, split) for split in splits}


def read_document(file: str) -> Document:
    """The keys of a JSON file as they were typed, or the long form of a blend in a text file."""
    text = read_text(file)
    is_blend = not file.lower().endswith(_JSON) and lists.is_blend(text)
    return (lists.from_blend if is_blend else parse_json)(text, printable(file))


def _read(mixture: MixtureLike) -> tuple[Document, str | None] | None:
    """The keys of a dict or a file, and the file. None for any other form of mixture."""
    if not isinstance(mixture, Mapping | Mixture | str | os.PathLike):
        raise GrainmixError(
            f"a mixture is a path, a string, a dict or a Mixture, not {type(mixture).__name__}. "
            'Try {"name": dataset}, or {"name": {"path": ..., "weight": ...}}.'
        )
    if isinstance(mixture, Mapping):
        if splits := next(filter(holds_splits, (mixture, mixture.get("sources"))), None):
            mixture = {"dataset": splits}  # which is refused. As sources, "test" would be read.
        (fields, lines), file = Document(mixture, {}), None
    elif isinstance(mixture, Mixture) or not _is_recipe_file(os.fspath(mixture)):
        return None
    else:
        file = expand(mixture)
        file = file if "://" in file else os.path.abspath(file)
        fields, lines = read_document(file)
    if not isinstance(fields, Mapping):
        raise GrainmixError(
            f"{printable(file)} holds a {type(fields).__name__}, not an object of sources. "
            'Write {"name": {"path": ..., "weight": ...}}.'
        )
    return Document({key: value for key, value in fields.items() if key != "$schema"}, lines), file


def _is_recipe_file(typed: str) -> bool:
    text = credentials.public(typed)
    if text.lower().endswith(_JSON) or _REMOTE_BLEND.fullmatch(text):
        return "*" not in text
    if _DATA.search(text) or not text.strip():
        return False
    path = expand(typed)
    is_list = "," in text or ";" in text or lists.is_weighted_blend(text)
    return os.path.isfile(path) or not (_names_data(path) or is_list)


def _names_data(path: str) -> bool:
    """Whether `path` exists, or is the prefix of Megatron's two files."""
    return any(os.path.exists(path + ending) for ending in ("", ".bin", ".idx"))


def _from_document(document: Document, file: str | None, split: str | None) -> Mixture:
    fields, lines = document
    origin = printable(file or "mixture")
    if split is not None or lists.is_manifest(fields):
        fields, lines = lists.from_manifest(Document(fields, lines), origin, split)
        return Mixture.parse(fields, file, lines, split)
    if "sources" in fields and not _is_source_entry(fields["sources"]):
        return Mixture.parse(fields, file, lines)
    if _is_paths(fields.get("train")) and (odd := [k for k in fields if k not in lists.SPLITS]):
        # Taken for a mixture, a manifest with a misspelt split would train on held-out data.
        raise GrainmixError(
            f'{located(origin, lines, odd[0])}: there is a split "train", and {quote(odd[0])}, '
            f"which is no split. {suggest(odd[0], lists.SPLITS)} "
            'If "train" is a source, write it as {"path": ...}.'
        )
    for key, value in fields.items():
        if key in OPTIONS and not isinstance(value, Mapping):
            raise GrainmixError(
                f"{located(origin, lines, key)}: {quote(key)} belongs to the long form. "
                'Put the sources under a "sources" key beside it.'
            )
    lines = {("sources", *place): line for place, line in lines.items()}
    return Mixture.parse({"sources": fields}, file, lines)


def _is_source_entry(value: Any) -> bool:
    """Tells a MaxText source that happens to be named "sources" from the long form."""
    return isinstance(value, Mapping) and _is_paths(value.get("path"))


def _is_paths(value: Any) -> bool:
    return isinstance(value, str | list)
