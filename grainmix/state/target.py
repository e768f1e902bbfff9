"""What a run should be from some step on: a mixture resolved against its data."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from grainmix.errors import GrainmixError, quote
from grainmix.recipe.mixture import Mixture
from grainmix.state.model import Change, Fingerprint, Run, Settings, digest_of

_OBJECT = "<Python object>"
_LEAST_SHARE = 1e-30  # Grain turns the ratio of the largest weight to the smallest into an int


class Wanted(NamedTuple):
    """One source of a target. See `SourceState` for the fields."""

    fingerprint: Fingerprint
    share: float
    cap: int | None
    overflow: str | None


class Recipe(NamedTuple):
    """A mixture as the state keeps it."""

    text: str
    file: str | None
    digest: str
    """Leaves out paths, which may differ between hosts. Fingerprints stand in for them."""

    @classmethod
    def of(cls, mixture: Mixture) -> "Recipe":
        text = json.dumps(mixture.to_dict(), sort_keys=True, default=lambda _: _OBJECT)
        fields = json.loads(text)
        for entry in _entries(fields):
            for key in ("path", "data", "format", "tokens"):
                entry.pop(key, None)
        return cls(text, mixture.file, digest_of(fields))


@dataclass(frozen=True)
class Target:
    settings: Settings
    unit: Literal["records", "tokens"]
    stop: Literal["never_exhausted", "first_exhausted", "all_exhausted"]
    sources: Mapping[str, Wanted]
    """Those needed now or later, in order of first need."""
    recipe: Recipe
    file_digest: str
    warnings: tuple[str, ...] = ()

    @classmethod
    def of(cls, run: Run) -> "Target":
        """The target that `run` already meets."""
        sources = {
            name: Wanted(s.fingerprint, s.share, s.cap, s.overflow)
            for name, s in run.sources.items()
            if s.share or not s.started
        }
        recipe = Recipe(run.log[-1].mixture, run.log[-1].file, run.recipe)
        return cls(run.settings, run.unit, run.stop, sources, recipe, run.file_digest)


def shares_at(
    mixture: Mixture, step: int, fingerprints: Mapping[str, Fingerprint]
) -> dict[str, float]:
    """The shares that the mixer is given at `step`."""
    sizes = {name: fingerprint.size for name, fingerprint in fingerprints.items()}
    shares = mixture.shares(step, sizes)
    return {name: max(float(share), _LEAST_SHARE) for name, share in shares.items()}


def recall(change: Change, given: Mixture | None = None) -> Mixture:
    """The mixture of a log entry. Python objects, which are not saved, come from `given`."""
    return mixture_from_text(change.mixture, (given and given.file) or change.file, given)


def mixture_from_text(text: str, file: str | None, given: Mixture | None) -> Mixture:
    """The inverse of `Recipe.of`."""
    try:
        fields = json.loads(text)
        members = [item for entry in _entries(fields) for item in entry.get("sources", {}).items()]
    except (ValueError, AttributeError) as error:
        raise GrainmixError(
            f"the state's log holds no readable mixture ({error}). Restore an unedited checkpoint."
        ) from error
    for name, entry in members:
        for key in ("data", "transform"):
            if entry.get(key) == _OBJECT:
                entry[key] = getattr(given and given.leaves.get(name), key, None)
                if entry[key] is None:
                    raise GrainmixError(
                        f"source {quote(name)}: its {key} is a Python object, which a checkpoint "
                        "does not hold. Put the source in the mixture that you resume with."
                    )
    return Mixture.parse(fields, file)


def _entries(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """The top level of a long form, and every source and group under it."""
    return [fields, *(e for member in fields.get("sources", {}).values() for e in _entries(member))]
