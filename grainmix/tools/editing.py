"""A mixture file as it was typed, for tools that write it out again somewhere else."""

import glob
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from grainmix.errors import GrainmixError, printable
from grainmix.formats.find import find_files
from grainmix.recipe.load import read_document
from grainmix.recipe.mixture import Mixture
from grainmix.recipe.values import canonical_name
from grainmix.storage import fs
from grainmix.storage.paths import search

_WILDCARD = re.compile(r"[*?\[]")


def as_typed(file: str) -> Any:
    return read_document(file).value


def top_level(fields: dict[str, Any]) -> dict[str, Any]:
    """The object that holds the sources, in either form. "$schema" is not a source."""
    sources = fields.get("sources")
    if not isinstance(sources, dict):
        return {} if "sources" in fields else fields
    return fields if isinstance(sources.get("path"), str | list) else sources


def entries_of(members: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Every source and group, to be edited in place. A bare path becomes an object."""
    for name, entry in members.items():
        if name != "$schema" and isinstance(entry, str | list | dict):
            if not isinstance(entry, dict):
                entry = members[name] = {"path": entry}
            yield canonical_name(name), entry
            if isinstance(entry.get("sources"), dict):
                yield from entries_of(entry["sources"])


def moved(path: Any, old: str | None, new: str | None = None) -> Any:
    """Rewrites a source's "path" for a mixture file that moves from folder `old` to folder `new`.

    Without `new`, the result is absolute.
    """
    if not isinstance(path, str):
        return [moved(pattern, old, new) for pattern in path]
    if path.startswith(("/", "~", "$")) or fs.is_remote(path) or (old and old == new):
        return path
    root = old or os.getcwd()
    if not fs.is_remote(root):
        with suppress(GrainmixError):  # opening the source will report it
            root = search(path, old, _matches).root
    if new is not None and not (fs.is_remote(root) or fs.is_remote(new)):
        # Paths are joined as text, so ".." does not follow a link.
        root = os.path.relpath(root, new)
    joined = _joined(root, path)
    return joined if fs.is_remote(joined) else os.path.normpath(joined)


def move_paths(entry: dict[str, Any], old: str | None, new: str | None = None) -> None:
    """Rewrites a source's paths with `moved`: of its data, index, attributes and exclusions."""
    for key in filter(entry.get, ("path", "index", "attributes")):
        entry[key] = moved(entry[key], old, new)
    if excludes := entry.get("exclude"):
        lists = [dict(one) for one in (excludes if isinstance(excludes, list) else [excludes])]
        for one in (one for one in lists if isinstance(one.get("records"), str)):
            one["records"] = moved(one["records"], old, new)
        entry["exclude"] = lists if isinstance(excludes, list) else lists[0]


def relocated(mixture: Mixture, folder: str | None, unit: str) -> dict[str, Any]:
    """The mixture as it was typed, for a file in `folder` whose weights count `unit`."""
    typed = mixture.file and mixture.split is None
    fields: dict[str, Any] = as_typed(str(mixture.file)) if typed else mixture.to_dict()
    for _, entry in entries_of(top_level(fields)):
        move_paths(entry, mixture.folder, folder)
    if top_level(fields) is not fields:
        move_paths(fields, mixture.folder, folder)
    if isinstance(fields.get("$schema"), str):
        fields["$schema"] = moved(fields["$schema"], mixture.folder, folder)
    if unit != mixture.unit:
        if top_level(fields) is fields:
            schema = {"$schema": fields.pop("$schema")} if "$schema" in fields else {}
            fields = {**schema, "unit": unit, "sources": fields}
        fields["unit"] = unit
    return fields


def _joined(root: str, pattern: str) -> str:
    return os.path.join(glob.escape(root) if _WILDCARD.search(pattern) else root, pattern)


def _matches(root: str, pattern: str) -> list[str]:
    try:
        return find_files([_joined(root, pattern)], None)
    except GrainmixError:
        return []


def folder_of(file: str) -> str:
    return os.path.dirname(fs.absolute(file))


def check_free(file: str, overwrite: bool) -> None:
    if not overwrite and fs.exists(file):
        raise GrainmixError(f"{printable(file)} exists. Choose another name, or pass --overwrite.")


def write(file: str, fields: dict[str, Any]) -> None:
    """Replaces the file in one step, since a running job may be watching it."""
    data = f"{json.dumps(fields, indent=2, ensure_ascii=False)}\n".encode(errors="backslashreplace")
    fs.write_bytes(file, data)
