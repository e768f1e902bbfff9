"""Adding traced records to an exclusion list, and getting back a list's earlier content."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from grainmix.errors import GrainmixError, printable, quote
from grainmix.formats.table import format_of
from grainmix.sources.select.exclusions import RecordList
from grainmix.sources.select.list_file import line_of, normalised
from grainmix.state.selection import Part
from grainmix.storage import fs
from grainmix.storage.encoding import as_text
from grainmix.storage.files import Files
from grainmix.storage.paths import expand


def list_as_it_was(listing: RecordList, part: Part, scratch: str) -> str | None:
    """The path of a list, or of a copy of its first lines, if that matches `part`."""
    if not isinstance(listing.where, str):
        return None
    files = Files()
    try:
        if listing.read("", files).part == part:
            return listing.where
        seen, copy = set[int](), os.path.join(scratch, f"{part.digest}.txt")
        with open(copy, "w", encoding="utf-8") as file:
            for text, hashed in listing.entries():
                if len(seen) == part.size:
                    break
                seen.add(hashed)
                file.write(line_of(text, copy))
        return copy if replace(listing, where=copy).read("", files).part == part else None
    finally:
        files.close()


def write_lists(
    path: str, entries: Mapping[str, Sequence[str]], keys: Mapping[str, str | None]
) -> list[dict[str, Any]]:
    """Appends each source's entries to a list, and says what was written.

    Files of different sources may have the same names, so with several sources each gets a list of
    its own: leaked.txt becomes leaked.web.txt and leaked.code.txt.
    """
    stem, ending = os.path.splitext(expand(path))
    written, taken = [], set()
    for name, found in sorted(entries.items()):
        word = re.sub(r"[^\w-]+", "_", name)
        while word.casefold() in taken:
            word += "_"
        taken.add(word.casefold())
        file = fs.absolute(f"{stem}.{word}{ending}" if len(entries) > 1 else stem + ending)
        counts = {"records": len(set(found)), "added": _append(file, found, keys[name])}
        written.append({"source": name, "file": file, "key": keys[name], **counts})
    return written


def _append(path: str, entries: Iterable[str], key: str | None) -> int:
    """Replaces the file in one step, since a running job may be watching it."""
    new, text = dict.fromkeys(map(normalised, entries)), ""
    if fs.exists(path):
        data = fs.read_bytes(path)
        try:
            text = as_text(data, newline="").read()
        except UnicodeError:
            raise GrainmixError(
                f"{printable(path)} is not plain text, so nothing can be added. Give another file."
            ) from None
        are_places = any(map(_is_place, new))
        for entry, _ in RecordList(path, "keys" if key else "indices", key).entries():
            if key and not are_places and _is_place(entry):
                raise GrainmixError(
                    f"{printable(path)} lists places, such as {quote(entry)}, and a list of "
                    f"{quote(key)} values would not exclude those. Leave out --key, or give "
                    "another file."
                )
            new.pop(entry, None)
    text += "\n" * (text[-1:] not in ("", "\n", "\r"))
    fs.write_bytes(path, "".join([text, *(line_of(entry, path) for entry in new)]).encode())
    return len(new)


def _is_place(entry: str) -> bool:
    file, _, index = entry.partition(":")
    return index.isdecimal() and format_of(file) is not None
