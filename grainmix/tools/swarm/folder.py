"""A swarm's folder: a mixture file for each run, the table of shares, and the target."""

import csv
import dataclasses
import io
import json
import os
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from grainmix.errors import GrainmixError, listing, printable
from grainmix.progress import progress
from grainmix.recipe.mixture import Mixture
from grainmix.storage import fs
from grainmix.text.reading import Reading
from grainmix.tools import editing
from grainmix.tools.sizes import sizes_for_planning
from grainmix.tools.swarm.design import Run, extended, run_fields, scaled_down
from grainmix.tools.swarm.results import read_shares
from grainmix.tools.swarm.tables import read_table
from grainmix.tools.swarm.target import Target, measure

DESCRIPTION = "swarm.json"
SHARES = "shares.csv"


class Swarm(NamedTuple):
    """The large run, the small run that stands for it, and the shares that the swarm tries."""

    target: Target
    small: Target
    runs: list[Run]


@dataclasses.dataclass(frozen=True)
class _Description:
    version: Literal[1]
    target: Target
    small: Target


def read_swarm(folder: str) -> Swarm:
    file = os.path.join(folder, DESCRIPTION)
    if not fs.exists(file):
        raise GrainmixError(
            f"{printable(folder)} has no {DESCRIPTION}. Give the folder that `grainmix swarm` "
            "wrote, or a table of shares."
        )
    try:
        found = msgspec.json.decode(fs.read_bytes(file), type=_Description)
    except msgspec.DecodeError as error:
        raise GrainmixError(
            f"{printable(file)} is damaged ({printable(error)}). Restore it, or run the same "
            "`grainmix swarm` into a new folder."
        ) from None
    here = fs.resolved(folder)
    target, small = (dataclasses.replace(t, folder=here) for t in (found.target, found.small))
    table = read_table(os.path.join(folder, SHARES))
    runs = [
        Run(name, row.get("kind", ""), int(seed) if seed.isdecimal() else seed, shares)
        for (name, shares), row in zip(read_shares(table).items(), table.rows.values(), strict=True)
        for seed in [row.get("seed", "")]
    ]
    return Swarm(target, small, runs)


def write_swarm(
    mixture: Mixture,
    folder: str,
    *,
    count: int,
    tokens: int,
    target_tokens: int,
    groups: Sequence[str],
    reading: Reading,
    sample: int | None,
) -> tuple[Swarm, int, list[str]]:
    """Fills `folder` up to `count` runs. Returns the swarm, how many runs it had, and warnings."""
    if tokens > target_tokens:
        raise GrainmixError("--tokens is above --target-tokens. Give the small runs' budget first.")
    folder = fs.absolute(folder)
    target, sizes, warnings = measure(mixture, target_tokens, groups, reading, sample)
    small, rough = scaled_down(target := target.moved_to(folder), sizes, tokens)
    before = fresh = Swarm(target, small, [])
    if fs.exists(os.path.join(folder, DESCRIPTION)):
        _check_comparable(before := read_swarm(folder), fresh, folder)
    earlier, runs = before.runs, extended(before.runs, target, count)
    as_run = Mixture.parse(small.fields, os.path.join(folder, DESCRIPTION))
    if not fs.is_remote(folder):
        os.makedirs(folder, exist_ok=True)  # relative paths pass through it
    sizes_for_planning(as_run, list(sizes), reading, 32)  # refuses now what a run would refuse
    with progress("Writing runs", len(runs) - len(earlier)) as advance:
        for run in runs[len(earlier) :]:
            editing.write(os.path.join(folder, f"{run.name}.json"), run_fields(small, run))
            advance(1)
    removed = {  # the earlier runs of these still count, and a proposal gives them no share
        name: dataclasses.replace(part, members={}, present=0, most=0)
        for name, part in before.target.parts.items()
        if name not in target.parts
    }
    target = dataclasses.replace(target, parts=target.parts | removed)
    fs.write_bytes(os.path.join(folder, SHARES), _table(runs, list(target.parts)))
    saved = (dataclasses.replace(one, folder=None) for one in (target, small))
    description = msgspec.json.encode(_Description(1, *saved))
    editing.write(os.path.join(folder, DESCRIPTION), json.loads(description))
    return Swarm(target, small, runs), len(earlier), warnings + rough


def _table(runs: Sequence[Run], parts: Sequence[str]) -> bytes:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["run", "kind", "seed", *(f"share/{name}" for name in parts)])
    writer.writerows([*run[:3], *(run.shares.get(name, 0) for name in parts)] for run in runs)
    return text.getvalue().encode()


def _check_comparable(old: Swarm, new: Swarm, folder: str) -> None:
    """Sources may come and go and weights may change, but a share must mean what it meant."""

    def facts(swarm: Swarm) -> dict[str, Any]:
        mixture, parts = Mixture.parse(swarm.small.fields), swarm.small.parts
        found: dict[str, Any] = {"--tokens": swarm.small.tokens, "the schedule": mixture.schedule}
        found["--target-tokens"] = swarm.target.tokens
        for key, part in parts.items():
            for name, ratio in part.members.items():
                keys = mixture.leaves[name].options() | {"weight": round(ratio, 6)}
                found[f"source {name}"] = key, keys
            found[f"the size of {key}"] = float(f"{part.tokens:.6g}")
        return found

    before, now = facts(old), facts(new)
    if changed := [key for key in before if before[key] != now.get(key, before[key])]:
        raise GrainmixError(
            f"{printable(folder)} has runs with another setting of {listing(changed)}, so their "
            "losses would not compare with new ones. Undo the change, or give another --out."
        )
