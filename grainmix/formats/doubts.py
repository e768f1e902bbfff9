"""Files that a path matches and that the user may not have meant: held-out splits and copies."""

import fnmatch
import json
import os
import re
import stat
from collections.abc import Collection, Sequence
from functools import cache
from typing import NamedTuple

from grainmix.errors import listing, printable
from grainmix.formats.foreign import COMPRESSION
from grainmix.storage import fs

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
"""The words by which Hugging Face's `load_dataset` tells splits apart."""
_WORD = re.compile(r"[^\W\d_]+")
_ENDING = re.compile(rf"(?i)(\.(jsonl?|ndjson))?{COMPRESSION}$")


class Doubt(NamedTuple):
    """Some of the files that a path matches, and why they may be unwanted."""

    files: list[str]
    cause: str
    to_keep: str
    """Says how to read these files after all."""

    def to_narrow(self, others: Sequence[str], root: str) -> str | None:
        """The path that matches only `others`, relative to `root`, if one pattern can."""
        pattern = _pattern(others, self.files)
        return pattern and _as_json(pattern.removeprefix(os.path.join(root, "") if root else ""))

    def to_exclude(self, others: Sequence[str], folder: str) -> str:
        """The key that leaves these files out. `folder` is the one that all the files share."""
        pattern = len(self.files) > 3 and _pattern(self.files, others)
        names = [path.removeprefix(folder) for path in ([pattern] if pattern else self.files)]
        return f'"exclude": {_as_json({"files": names})}'


def held_out(paths: Sequence[str]) -> Doubt | None:
    """The validation and test files among `paths`, if there are also files of another split.

    A word such as "test" names a split if another split is named too, if it is a file's or folder's
    whole name, or if it alone tells two files apart. So unit_tests.jsonl and dev_blogs.jsonl are
    ordinary beside books.jsonl.
    """
    folder = shared_folder(paths)
    text = " ".join([path[len(folder) :] for path in paths]).lower()
    if not any(word in text for word, split in _SPLITS.items() if split != "train"):
        return None
    words = {path: _words(path.removeprefix(folder)) for path in paths}
    shapes = set(words.values())
    named = {shape: {w for part in shape for w in part if w in _SPLITS} for shape in shapes}
    everywhere = set.intersection(*named.values()) if named else set()
    splits = {shape: {_SPLITS[w] for w in found - everywhere} for shape, found in named.items()}
    all_splits = set().union(*splits.values())

    def is_surely_a_split(shape: tuple[tuple[str, ...], ...]) -> bool:
        rest = tuple(tuple(w for w in part if w not in named[shape] - everywhere) for part in shape)
        return rest in shapes or any(old and not new for old, new in zip(shape, rest, strict=True))

    held = {shape for shape, found in splits.items() if found - {"train"}}
    if len(all_splits) < 2:
        held = set(filter(is_surely_a_split, held))
    if held == shapes:  # a source for evaluation, which keeps to one split
        held = {shape for shape in held if "test" in splits[shape]}
    if not held or held == shapes:
        return None
    files = [path for path in paths if words[path] in held]
    other = next(path for path in paths if words[path] not in held)
    names = listing((path.removeprefix(folder) for path in files), 3)
    return Doubt(
        files,
        f"holds several splits: {names} beside {printable(other.removeprefix(folder))}",
        "To read every split, list a pattern for each.",
    )


def _words(name: str) -> tuple[tuple[str, ...], ...]:
    """The words in each part of a path, but for the file's ending and the shard's number."""
    *folders, file = re.sub(r"\d-of-\d", "", name).split("/")
    values = [folder.rpartition("=")[2] for folder in folders]  # as in split=test
    stem = os.path.splitext(re.sub(rf"{COMPRESSION}$", "", file))[0]
    return tuple(tuple(_WORD.findall(part.lower())) for part in [*values, stem])


def copies(paths: Sequence[str], first: Collection[str]) -> Doubt | None:
    """The files whose names differ from another's only by compression, or as .json from .jsonl.

    Of each such group, the file that is kept is one in `first`, or else the plain one.
    """
    endings = set(filter(_ENDING.fullmatch, {path[path.rfind(".") :] for path in paths}))
    if not endings - {".jsonl"}:
        return None
    kept: dict[str, str] = {}
    ranked = sorted(paths, key=lambda p: (p not in first, not p.endswith(".jsonl"), p))
    pairs = {p: same for p in ranked if (same := kept.setdefault(_ENDING.sub("", p), p)) != p}
    if not pairs:
        return None
    names = (f"{os.path.basename(p)} beside {os.path.basename(same)}" for p, same in pairs.items())
    return Doubt(
        list(pairs),
        f"holds {listing(names, 3)}, so each record might come twice",
        "If their records differ, rename the files or make a source of each.",
    )


def links(paths: Sequence[str], first: Collection[str]) -> Doubt | None:
    """The paths that are further names of a file in `paths`. Those in `first` are kept first."""
    real_folder = cache(os.path.realpath)
    names: dict[object, list[tuple[bool, bool, str]]] = {}
    for path in (path for path in paths if not fs.is_remote(path)):
        try:
            is_link = stat.S_ISLNK((found := os.lstat(path)).st_mode)
            found = os.stat(path) if is_link else found
        except OSError:
            continue  # opening the file reports it
        folder, _, name = (os.path.realpath(path) if is_link else path).rpartition("/")
        # Some network mounts make up inode numbers, so those count only for hard links.
        file = (found.st_dev, found.st_ino) if found.st_nlink > 1 else (real_folder(folder), name)
        is_indirect = is_link or real_folder(folder) != folder
        names.setdefault(file, []).append((path not in first, is_indirect, path))
    groups = (sorted(same) for same in names.values() if len(same) > 1)
    if not (further := sorted(path for same in groups for *_, path in same[1:])):
        return None
    shown = listing(map(os.path.basename, further), 3)
    return Doubt(further, f"holds links to its other files ({shown}), whose records come twice", "")


def shared_folder(paths: Sequence[str]) -> str:
    """The folder that holds all of `paths`, with its final slash."""
    prefix = os.path.commonprefix(list(paths))  # noqa: RUF071
    return prefix[: prefix.rfind("/") + 1]


def _pattern(wanted: Sequence[str], unwanted: Sequence[str]) -> str | None:
    """A pattern for all of `wanted` and none of `unwanted`, if there is a simple one."""
    rows = [path.split("/") for path in wanted]
    if len(set(map(len, rows))) != 1:
        return None
    pattern = [_part_pattern(sorted(set(names))) for names in zip(*rows, strict=True)]
    others = (parts for path in unwanted if len(parts := path.split("/")) >= len(pattern))
    if any(all(map(_fits, parts, pattern)) for parts in others):
        return None
    return "/".join(pattern)


def _fits(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def _part_pattern(names: Sequence[str]) -> str:
    """What the names begin and end with, and the split that all of them name in between."""
    if len(names) == 1:
        return names[0]
    start = os.path.commonprefix(list(names)).rstrip("0123456789")  # noqa: RUF071
    end = os.path.commonprefix([name[len(start) :][::-1] for name in names])[::-1]  # noqa: RUF071
    end = end[end.find(".") :] if "." in end else ""
    middles = [name[len(start) : len(name) - len(end)] for name in names]
    word = next((f"{w}*" for w in _SPLITS if all(w in middle for middle in middles)), "")
    return f"{start}*{word}{end}"


def _as_json(value: object) -> str:
    return printable(json.dumps(value, ensure_ascii=False))
