"""The demo's edits to its mixture, and the audit of the tokens delivered."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from grainmix.errors import GrainmixError, printable
from grainmix.recipe.load import load_mixture
from grainmix.text.tokenizers.builtin import ByteTokenizer
from grainmix.tools.demo import texts
from grainmix.tools.demo.job import SEQ_LEN

FIRST = {"prose": 0.7, "code": 0.3}
EDITS = {
    "reweight": {"prose": 0.4, "code": 0.6},
    "add tests": {"prose": 0.4, "code": 0.4, "tests": 0.2},
    "remove code": {"prose": 0.6, "tests": 0.4},
    "re-add code": {"prose": 0.3, "code": 0.5, "tests": 0.2},
}
SWAP = "swap a shard"
"""The last stage, in which a new shard of "code" arrives and an old one is lost."""

Segment = tuple[str, Sequence[int]]
"""A source's name and a run of tokens."""

_MARK = "data/.grainmix-demo"


class Stage(NamedTuple):
    """The result of one run of the demo's job."""

    name: str
    report: str
    wanted: dict[str, float]
    delivered: dict[str, float]
    """Shares of the records, once the packer holds nothing from before the edit."""
    segments: list[Segment]
    """In the last stage, these go on to the end of the first pass."""
    arrived: Mapping[str, list[str]] = {}
    gone: Mapping[str, list[str]] = {}
    """The records that each source gained and lost just before the stage."""


class Audit(NamedTuple):
    """Counts of the tokens that were due, delivered, lost and repeated over all stages."""

    tokens: int
    delivered: int
    lost: int
    repeated: int
    excluded: int
    """Tokens of the lost shard that were still to come. They are not among `tokens`."""

    @property
    def passed(self) -> bool:
        return not self.lost and not self.repeated


def prepare(folder: Path, mixture: Path | None, overwrite: bool) -> dict[str, list[str]]:
    """Writes the sources and the first mixture file, and returns each source's records."""
    file = folder / "grain_mixture.json"
    ours = (file, folder / "data", folder / "demo-checkpoints")
    if not (folder / _MARK).exists() and (taken := [path for path in ours if path.exists()]):
        raise GrainmixError(f"{printable(taken[0])} is not the demo's. Give it another --dir.")
    if mixture and load_mixture(mixture).leaves.keys() != FIRST.keys():
        raise GrainmixError(
            f'{printable(mixture)}: the demo starts from sources "prose" and "code". '
            "See configs/grain_mixture.json."
        )
    sources = texts.paragraphs()
    with tempfile.TemporaryDirectory() as scratch:
        texts.write_sources(made := Path(scratch), sources)
        wanted = {folder / p.relative_to(made): p.read_bytes() for p in made.glob("data/*/*")}
    wanted[file] = mixture.read_bytes() if mixture else _text(FIRST).encode()
    present = {*wanted, texts.shard_path(folder, "code", texts.SHARDS)}  # a killed demo leaves that
    changed = [p for p in sorted(present) if p.exists() and p.read_bytes() != wanted.get(p)]
    if changed and not overwrite:
        raise GrainmixError(
            f"{printable(changed[0])} is not as the demo writes it, and would be lost. Give "
            "another --dir, or add --overwrite."
        )
    for path in changed:
        path.unlink()
    for path, content in {folder / _MARK: b"", **wanted}.items():
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    return sources


def stages(folder: Path) -> Iterator[Stage]:
    """Runs the job once from the file as it is, then again after each edit."""
    file = folder / "grain_mixture.json"
    first = file.read_bytes()
    shutil.rmtree(folder / "demo-checkpoints", ignore_errors=True)
    try:
        yield _stage("start", file)
        for name, weights in EDITS.items():
            file.write_text(_text(weights))
            yield _stage(name, file)
        yield _swap_shard(file, weights)
    finally:
        file.write_bytes(first)


def audit(sources: Mapping[str, list[str]], stages: Sequence[Stage]) -> Audit:
    """Compares the delivered segments with the texts, without using the loader's own counts."""
    owed, got, excluded, allowed = _segments(sources), *(Counter[Segment]() for _ in range(3))
    for stage in stages:
        gone = _segments(stage.gone)
        owed = owed + _segments(stage.arrived) - gone
        excluded, allowed = excluded + gone, allowed + (gone & got)
        got.update((name, tuple(ids)) for name, ids in stage.segments)
    early = (got - owed) & allowed  # delivered before their shard was lost
    owed, excluded = owed + early, excluded - early
    sides = (owed, got, owed - got, got - owed, excluded)
    return Audit(*(sum(len(ids) * n for (_, ids), n in side.items()) for side in sides))


def _segments(sources: Mapping[str, list[str]]) -> Counter[Segment]:
    found: Counter[Segment] = Counter()
    for name, records in sources.items():
        for text in records:
            ids = (ByteTokenizer.bos, *text.encode(), ByteTokenizer.eos)
            found.update((name, ids[at : at + SEQ_LEN]) for at in range(0, len(ids), SEQ_LEN))
    return found


def _swap_shard(file: Path, weights: dict[str, float]) -> Stage:
    """Runs the last stage, then restores the data, which the manual's examples go on to use."""
    old, arrived = texts.shards(texts.paragraphs()["code"]), texts.late_paragraphs()
    lost, new = (texts.shard_path(file.parent, "code", number) for number in (0, len(old)))
    try:
        lost.unlink()
        texts.write_shard(new, arrived)
        file.write_text(_text(weights, new_files="adopt", exclude={"files": [lost.name]}))
        return _stage(SWAP, file)._replace(arrived={"code": arrived}, gone={"code": old[0]})
    finally:
        new.unlink(missing_ok=True)
        texts.write_shard(lost, old[0])


def _stage(name: str, file: Path) -> Stage:
    folder, last = file.parent.resolve(), name == SWAP
    command = [sys.executable, "-P", "-m", "grainmix.tools.demo.job", str(folder), str(last)]
    job = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    if job.returncode:
        raise GrainmixError(f"stage {name!r} of the demo failed: {job.stderr.strip()}")
    result = json.loads(job.stdout.splitlines()[-1])
    records = Counter(source for source, ids in result["stage"] if ids[-1] == ByteTokenizer.eos)
    wanted = {source: float(share) for source, share in load_mixture(file).shares().items()}
    delivered = {source: count / records.total() for source, count in sorted(records.items())}
    segments = result["settling"] + result["stage"] + result["rest"]
    return Stage(name, result["report"], wanted, delivered, segments)


def _text(weights: dict[str, float], **of_code: object) -> str:
    entries = {name: {"path": texts.pattern(name), "weight": w} for name, w in weights.items()}
    entries.get("code", {}).update(of_code)
    return json.dumps(entries, indent=2) + "\n"
