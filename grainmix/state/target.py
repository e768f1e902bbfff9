"""What a run should be from some step on: a mixture resolved against its data."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from grainmix.errors import GrainmixError, quote
from grainmix.recipe.mixture import Mixture, Stop, Unit
from grainmix.state.model import Fingerprint, Run, Settings, digest_of

_OBJECT = "<Python object>"
_OBJECT_KEYS = ("data", "transform")
_LEAST_SHARE = 1e-30  # Grain turns the ratio of the largest weight to the smallest into an int


class Wanted(NamedTuple):
    """One source of a target. See `SourceState` for the fields."""

    fingerprint: Fingerprint
    cap: int | None
    overflow: str | None
    share: float = 0.0


class Recipe(NamedTuple):
    """A mixture as the state keeps it."""

    text: str
    file: str | None
    digest: str
    """Leaves out paths, which may differ between hosts. Fingerprints stand in for them."""

    @classmethod
    def of(cls, mixture: Mixture) -> "Recipe":
        fields = mixture.to_dict()
        entries = [entry for _, entry in _members(fields)]
        for entry in entries:
            entry |= {key: _OBJECT for key in _OBJECT_KEYS if key in entry}
        text = json.dumps(fields, sort_keys=True)
        for entry in entries:
            for key in ("path", "data", "format", "tokens"):
                entry.pop(key, None)
        return cls(text, mixture.file, digest_of(fields))


@dataclass(frozen=True)
class Target:
    settings: Settings
    unit: Unit
    stop: Stop
    sources: Mapping[str, Wanted]
    """Those needed now or later, in order of first need."""
    recipe: Recipe
    file_digest: str
    warnings: tuple[str, ...] = ()

    @classmethod
    def of(cls, run: Run) -> "Target":
        """The target that `run` was made for, with every source that it knows."""
        sources = {n: Wanted(s.fingerprint, s.cap, s.overflow) for n, s in run.sources.items()}
        recipe = Recipe(run.log[-1].mixture, run.log[-1].file, run.recipe)
        return cls(run.settings, run.unit, run.stop, sources, recipe, run.file_digest)

    def at(self, step: int, mixture: Mixture) -> "Target":
        """This target with the shares of `step`, less the sources that are needed no more.

        A stream keeps those, since its hosts are at different steps and must have the same sources.
        """
        sizes = {name: wanted.fingerprint.size for name, wanted in self.sources.items()}
        shares = {n: max(float(s), _LEAST_SHARE) for n, s in mixture.shares(step, sizes).items()}
        names = mixture.needed(step) if self.settings.kind == "rows" else mixture.needed()
        sources = {
            name: self.sources[name]._replace(share=shares.get(name, 0.0))
            for name in names
            if name in self.sources
        }
        return replace(self, sources=sources)


def file_digest(mixture: Mixture) -> str:
    """See `Run.file_digest`."""
    return digest_of(Recipe.of(mixture).text)


def in_force(run: Run, given: Mixture) -> Mixture:
    """The mixture to resume with: `given`, unless an `update()` has overridden it since."""
    text = Recipe.of(given).text
    overridden = digest_of(text) == run.file_digest and text != run.log[-1].mixture
    if not overridden:
        return given
    last, file = run.log[-1], run.log[-1].file
    # If its paths went by the loader's own file, that may now be a copy. Any other may have moved.
    is_own = any(c.file == file for c in run.log if c.cause in ("start", "resume"))
    is_gone = file and "://" not in file and not os.path.isdir(os.path.dirname(file))
    return from_text(last.mixture, given.file if is_own or is_gone else file, given)


def from_text(text: str, file: str | None, given: Mixture) -> Mixture:
    """The inverse of `Recipe.of`. Python objects, which are not saved, come from `given`."""

    def fetch(name: str, key: str) -> Any:
        found = getattr(given.leaves.get(name), key, None)
        if found is None:
            raise GrainmixError(
                f"source {quote(name)}: its {key} is a Python object, which a checkpoint "
                "does not hold. Put the source in the mixture that you resume with."
            )
        return found

    return _parse(text, file, fetch, given.split)


def outline(text: str) -> Mixture:
    """The same for a caller that reads no data. Python objects are stand-ins."""
    return _parse(text, None, lambda _, key: [None] if key == "data" else id)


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


def _members(fields: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """Every source and group under a long form, with its name."""
    direct = list(fields.get("sources", {}).items())
    return [*direct, *(member for _, entry in direct for member in _members(entry))]
