"""Mixtures as a state keeps them, and which one a resume goes on with."""

import itertools
import json
import os
import re
from collections.abc import Callable
from typing import Any

from grainmix import credentials
from grainmix.errors import GrainmixError, quote
from grainmix.recipe.mixture import OPEN_KEYS, Mixture
from grainmix.state.fingerprint import digest_of
from grainmix.state.model import Run

_OBJECT = "<Python object>"
_OBJECT_KEYS = ("data", "transform")
_PATH_KEYS = ("path", "index", "attributes", "chat_template")
_URL = re.compile(r"[\w:]+://")


def mixture_text(mixture: Mixture, with_secrets: bool = False) -> str:
    """The mixture as JSON text, with a placeholder for each Python object."""
    fields = mixture.to_dict()
    for _, entry in _members(fields):
        entry |= {key: _OBJECT for key in _OBJECT_KEYS if type(entry.get(key, "")) is not str}
    text = json.dumps(fields, sort_keys=True)
    return text if with_secrets else without_secrets(text)


def without_secrets(text: str) -> str:
    """A mixture's text with each URL in its public form."""
    return _with_urls(text, credentials.public)


def secret_urls(text: str) -> list[str]:
    """The URLs in a mixture's text that hold a password, a token or a signature."""
    urls: dict[str, str] = {}
    _with_urls(text, lambda url: urls.setdefault(url, url))
    return [url for url in urls if credentials.public(url) != url]


def file_digest(text: str) -> str:
    """A digest of all that a mixture says. A resume and `watch` apply a mixture if it differs."""
    return digest_of(_fields(without_secrets(text)))


def recipe_digest(text: str) -> str:
    """A digest that tells whether a mixture was edited.

    It leaves out where the files are, so that data can move and hosts can mount it anywhere. It
    also leaves out a `"shuffle": true`, whose effect shows in the source's own state.
    """
    fields = _without_default_order(_fields(text))
    for _, entry in _members(fields):
        for key in ("path", "index", "attributes", "data", "format", "tokens"):
            entry.pop(key, None)
        for exclude in _with_list_files(entry):
            exclude["records"] = ""  # the state has a digest of the list's content
    return digest_of(fields)


def earlier_file_digest(text: str) -> str:
    """The `file_digest` of formats 1 and 2. It cannot be upgraded without the loader's mixture."""
    fields = _without_default_order(_fields(text))
    if fields.get("unit") == "by_format":
        del fields["unit"]
    return digest_of(json.dumps(fields, sort_keys=True))


def in_force(run: Run, given: Mixture, parse: Callable[..., Mixture] | None = None) -> Mixture:
    """The mixture to resume with: `given`, unless an `update()` has overridden it since.

    A caller that reads no data may pass `outline` as `parse`.
    """
    text, last, file = mixture_text(given), run.log[-1], run.log[-1].file
    digest = file_digest if file_digest(text) == run.file_digest else earlier_file_digest
    own = (digest(text), digest(mixture_text(given.with_unit(run.unit))))
    if own[0] != run.file_digest or digest(last.mixture) in own:
        return given
    # Relative paths start from the loader's present file if they started from its earlier one,
    # which may have been copied, or from a folder that is gone.
    is_own = any(c.file == file for c in run.log if c.cause.opens_run)
    is_gone = file and "://" not in file and not os.path.isdir(os.path.dirname(file))
    file = given.file if is_own or is_gone else file
    return parse(last.mixture, file) if parse else from_text(last.mixture, file, given)


def from_text(text: str, file: str | None, given: Mixture) -> Mixture:
    """The inverse of `mixture_text`. Python objects and secrets come from `given`."""

    def fetch(name: str, key: str) -> Any:
        group = given.entries[name].source if name in given.entries else None
        found = getattr(given.leaves.get(name, group) if name else given, key, None)
        if found is None:
            raise GrainmixError(
                f"{f'source {quote(name)}' if name else 'the mixture'}: its {key} is a Python "
                "object, which a checkpoint does not hold. Put it in the mixture that you "
                "resume with."
            )
        return found

    urls = {credentials.public(url): url for url in secret_urls(mixture_text(given, True))}
    text = _with_urls(text, lambda url: urls.get(url, url)) if urls else text
    return _parse(text, file, fetch, given.split)


def outline(text: str, file: str | None = None) -> Mixture:
    """`from_text` for a caller that reads no data. Python objects are stand-ins."""
    return _parse(text, file, lambda _, key: [None] if key == "data" else id)


def _parse(
    text: str, file: str | None, fetch: Callable[[str, str], Any], split: str | None = None
) -> Mixture:
    for name, entry in _members(fields := _fields(text)):
        entry |= {k: fetch(name, k) for k in _OBJECT_KEYS if entry.get(k) == _OBJECT}
    return Mixture.parse(OPEN_KEYS | fields, file, split=split)  # a saved mixture is complete


def _fields(text: str) -> dict[str, Any]:
    try:
        fields: dict[str, Any] = json.loads(text)
        _members(fields)
    except (ValueError, AttributeError, RecursionError) as error:
        raise GrainmixError(
            f"the state's log holds no readable mixture ({error}). Restore an unedited checkpoint."
        ) from error
    return fields


def _with_urls(text: str, change: Callable[[str], str]) -> str:
    """Applies `change` to the URLs of files. A URL in a filter or among keys is data, and stays."""

    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(changed, value))
        return change(value) if isinstance(value, str) and _URL.match(value) else value

    if "://" not in text:
        return text
    for _, entry in _members(fields := _fields(text)):
        entry |= {key: changed(entry[key]) for key in _PATH_KEYS if key in entry}
        for exclude in _with_list_files(entry):
            exclude["records"] = changed(exclude["records"])
    return json.dumps(fields, sort_keys=True)


def _with_list_files(entry: dict[str, Any]) -> list[dict[str, Any]]:
    """The entry's exclusions whose records are in a file."""
    excludes = found if isinstance(found := entry.get("exclude", []), list) else [found]
    return [exclude for exclude in excludes if isinstance(exclude.get("records"), str)]


def _without_default_order(fields: dict[str, Any]) -> dict[str, Any]:
    """Drops each `"shuffle": true` that overrides no other value."""
    parents = (entry for _, entry in _members(fields) if "sources" in entry)
    if all(entry.get("shuffle", True) is True for entry in parents):
        for _, entry in _members(fields):
            if entry.get("shuffle") is True:
                del entry["shuffle"]
    return fields


def _members(fields: dict[str, Any], name: str = "") -> list[tuple[str, dict[str, Any]]]:
    """A long form itself, named "", and every group and source under it, each with its name."""
    below = (_members(entry, own) for own, entry in fields.get("sources", {}).items())
    return [(name, fields), *itertools.chain(*below)]
