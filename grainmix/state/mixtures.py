"""Mixtures as a state keeps them, and which one a resume goes on with."""

import json
import os
from collections.abc import Callable
from typing import Any

from grainmix.errors import GrainmixError, quote
from grainmix.recipe.mixture import Mixture
from grainmix.state.fingerprint import digest_of
from grainmix.state.model import Run

_OBJECT = "<Python object>"
_OBJECT_KEYS = ("data", "transform")


def mixture_text(mixture: Mixture) -> str:
    """The mixture as JSON text, with a placeholder for each Python object."""
    fields = mixture.to_dict()
    for _, entry in _members(fields):
        entry |= {key: _OBJECT for key in _OBJECT_KEYS if type(entry.get(key, "")) is not str}
    return json.dumps(fields, sort_keys=True)


def recipe_digest(text: str) -> str:
    """A digest of a mixture's text without its paths, which may differ between hosts."""
    fields = json.loads(_comparable(text))
    for _, entry in _members(fields):
        for key in ("path", "data", "format", "tokens"):
            entry.pop(key, None)
        if isinstance(entry.get("exclude", {}).get("records"), str):
            entry["exclude"]["records"] = ""  # the state has a digest of the list's content
    return digest_of(fields)


def file_digest(text: str) -> str:
    """A digest of a mixture's whole text. See `Run.file_digest`."""
    return digest_of(_comparable(text))


def in_force(run: Run, given: Mixture, parse: Callable[..., Mixture] | None = None) -> Mixture:
    """The mixture to resume with: `given`, unless an `update()` has overridden it since.

    A caller that reads no data may pass `outline` as `parse`.
    """
    digest = file_digest(mixture_text(given))
    if digest != run.file_digest or digest == file_digest(run.log[-1].mixture):
        return given
    last, file = run.log[-1], run.log[-1].file
    # Relative paths start from the loader's present file if they started from its earlier one,
    # which may have been copied, or from a folder that is gone.
    is_own = any(c.file == file for c in run.log if c.cause.opens_run)
    is_gone = file and "://" not in file and not os.path.isdir(os.path.dirname(file))
    file = given.file if is_own or is_gone else file
    return parse(last.mixture, file) if parse else from_text(last.mixture, file, given)


def from_text(text: str, file: str | None, given: Mixture) -> Mixture:
    """The inverse of `mixture_text`. Python objects, which are not saved, come from `given`."""

    def fetch(name: str, key: str) -> Any:
        found = getattr(given.leaves.get(name), key, None)
        if found is None:
            raise GrainmixError(
                f"source {quote(name)}: its {key} is a Python object, which a checkpoint "
                "does not hold. Put the source in the mixture that you resume with."
            )
        return found

    return _parse(text, file, fetch, given.split)


def outline(text: str, file: str | None = None) -> Mixture:
    """`from_text` for a caller that reads no data. Python objects are stand-ins."""
    return _parse(text, file, lambda _, key: [None] if key == "data" else id)


def _parse(
    text: str, file: str | None, fetch: Callable[[str, str], Any], split: str | None = None
) -> Mixture:
    try:
        fields = json.loads(text)
        members = _members(fields)
    except (ValueError, AttributeError, RecursionError) as error:
        raise GrainmixError(
            f"the state's log holds no readable mixture ({error}). Restore an unedited checkpoint."
        ) from error
    for name, entry in members:
        entry |= {k: fetch(name, k) for k in _OBJECT_KEYS if entry.get(k) == _OBJECT}
    return Mixture.parse(fields, file, split=split)


def _comparable(text: str) -> str:
    """The text without a needless `"shuffle": true`, which release 0.1 left out of its digests."""
    if '"shuffle": true' not in text or "shuffle" in (fields := json.loads(text)):
        return text
    for _, entry in _members(fields):
        if entry.get("shuffle") is True:
            del entry["shuffle"]
    return json.dumps(fields, sort_keys=True)


def _members(fields: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """Every source and group under a long form, with its name."""
    direct = list(fields.get("sources", {}).items())
    return [*direct, *(member for _, entry in direct for member in _members(entry))]
