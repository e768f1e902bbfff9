"""From a source's patterns to its data files and their format."""

import os
from collections.abc import Sequence

from grainmix.errors import GrainmixError, listing, printable, quote
from grainmix.formats.table import format_of
from grainmix.recipe.text import expand
from grainmix.storage.listing import is_remote, match


def find_files(patterns: Sequence[str], folder: str | None) -> list[str]:
    """The files that `patterns` match, sorted, each once.

    A relative pattern is tried from `folder`, then from the working directory.
    """
    files: set[str] = set()
    for typed in patterns:
        pattern = expand(typed)
        roots = [""] if os.path.isabs(pattern) or is_remote(pattern) else [folder, os.getcwd()]
        tried = {r: match(r, pattern, _data_files) for r in dict.fromkeys(roots) if r is not None}
        found = [matches for matches in tried.values() if matches]
        places = " and ".join(map(printable, tried))
        if not found:
            hint = ' If these strings are the records, give them as "data".' * (len(patterns) > 3)
            if any(os.path.isdir(os.path.join(root, pattern)) for root in tried):
                hint = (
                    " It is a folder, so only .array_record, .jsonl and .parquet files count. "
                    'For those in its subfolders, add "/*".'
                )
            raise GrainmixError(
                f"{quote(typed)} matches no file{places and ' in ' + places}. "
                f"Correct the path.{hint}"
            )
        if len(found) > 1 and len({frozenset(map(os.path.realpath, f)) for f in found}) > 1:
            raise GrainmixError(
                f"{quote(typed)} matches different files in {places}. Make the path absolute, "
                "or run from another directory."
            )
        files.update(found[0])
    return sorted(files)


def _data_files(paths: Sequence[str]) -> list[str]:
    """Leaves out what tools put beside data: notes, markers and metadata in .json files."""
    names = {path: os.path.basename(path) for path in paths}
    return [
        path
        for path, name in names.items()
        if format_of(name) and not name.endswith(".json") and not name.startswith((".", "_"))
    ]


def format_of_all(paths: Sequence[str]) -> str:
    """The one format of a source's files. A name that does not tell means ArrayRecord."""
    examples = {format_of(path) or "array_record": path for path in paths}
    if len(examples) > 1:
        raise GrainmixError(
            f"its files are of several formats ({listing(examples.values())}). Narrow the "
            'pattern, make a source of each format, or set "format".'
        )
    return next(iter(examples))


def relative_names(paths: Sequence[str]) -> tuple[str, ...]:
    """`paths` without the folder that they share."""
    shared = os.path.commonprefix(list(paths)).rfind("/") + 1  # noqa: RUF071
    return tuple(path[shared:] for path in paths)


def find_saved(paths: Sequence[str], saved: Sequence[str]) -> list[str] | None:
    """The files among `paths` that go by the `saved` names, in their order, if all are there."""
    return next(iter(fitting_saved(paths, saved)), None)


def fitting_saved(paths: Sequence[str], saved: Sequence[str]) -> list[list[str]]:
    """The same for each folder that has files of all those names."""
    present = set(paths)
    roots = [path[: -len(saved[0])] for path in paths if path.endswith("/" + saved[0])]
    fitting = [root for root in roots if all(root + name in present for name in saved)]
    return [[root + name for name in saved] for root in fitting]
