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

import grainmix
from grainmix.errors import GrainmixError, printable
from grainmix.recipe.load import load_mixture
from grainmix.text.tokenizers.builtin import ByteTokenizer
from grainmix.tools.demo import texts

FIRST = {"prose": 0.7, "code": 0.3}
EDITS = {
    "reweight": {"prose": 0.4, "code": 0.6},
    "add tests": {"prose": 0.4, "code": 0.4, "tests": 0.2},
    "remove code": {"prose": 0.6, "tests": 0.4},
    "re-add code": {"prose": 0.3, "code": 0.5, "tests": 0.2},
    "split prose": {"prose-0": 0.3, "prose-1": 0.1, "code": 0.4, "tests": 0.2},
}
"""A name that ends in a number stands for that one shard."""
SWAP = "swap a shard"
"""The last stage, in which a new shard of "code" arrives and an old one is lost."""

Segment = tuple[str, str, int, Sequence[int]]
"""A folder of the data, the text of a record there, an offset in that record, and some tokens."""

Token = tuple[str, str, int, int]

_MARK = "data/.grainmix-demo"


class Stage(NamedTuple):
    """The result of one run of the demo's job."""

    name: str
    report: str
    wanted: dict[str, float]
    delivered: dict[str, float]
    """Shares of the records."""
    segments: list[Segment]
    """In the last stage, these go on to the end of the first pass."""
    arrived: Mapping[str, list[str]] = {}
    gone: Mapping[str, list[str]] = {}
    """The records that each source gained and lost just before the stage."""
    seen: str = ""
    """What `grainmix.seen` says after the stage."""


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
            stage = _stage(name, file)
            yield stage._replace(seen=_seen(folder)) if "prose-0" in weights else stage
        yield _swap_shard(file, weights)
    finally:
        file.write_bytes(first)


def audit(sources: Mapping[str, list[str]], stages: Sequence[Stage]) -> Audit:
    """Compares the delivered segments with the texts, without using the loader's own counts."""
    owed, got, excluded, allowed = _tokens(sources), *(Counter[Token]() for _ in range(3))
    for stage in stages:
        gone = _tokens(stage.gone)
        owed.update(_tokens(stage.arrived))
        owed.subtract(gone)
        excluded, allowed = excluded + gone, allowed + (gone & got)
        for name, text, first, ids in stage.segments:
            got.update((name, text, *pair) for pair in enumerate(ids, first))
    early = (got - owed) & allowed  # delivered before their shard was lost
    owed, excluded = owed + early, excluded - early
    return Audit(*(side.total() for side in (owed, got, owed - got, got - owed, excluded)))


def _tokens(sources: Mapping[str, list[str]]) -> Counter[Token]:
    return Counter(
        (name, text, *pair)
        for name, records in sources.items()
        for text in records
        for pair in enumerate((ByteTokenizer.bos, *text.encode(), ByteTokenizer.eos))
    )


def _seen(folder: Path) -> str:
    """Asks the checkpoints about a shard that has been in two sources."""
    file = texts.pattern("prose-0")
    places = [f"{file}:{k}" for k in range(len(texts.shards(texts.paragraphs()["prose"])[0]))]
    run = folder / "demo-checkpoints"
    trained = [found for found in grainmix.seen(run, None, places) if found["times"]]
    (first,) = grainmix.seen(run, None, [trained[0]["record"]], steps=True)
    return (
        f"{len(trained):,} of the {len(places):,} records of {file} were trained on, "
        f"{sum(found['times'] > 1 for found in trained)} of them twice. "
        f"{Path(first['record']).name} was in step {first['steps'][0]}."
    )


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
    pieces, rest = ([piece for step in result[key] for piece in step] for key in ("steps", "rest"))
    records = Counter(source for source, *_, ids in pieces if ids[-1] == ByteTokenizer.eos)
    wanted = {source: float(share) for source, share in load_mixture(file).shares().items()}
    delivered = {source: count / records.total() for source, count in sorted(records.items())}
    stored = {
        (name, f"part-{number}"): shard
        for name, own in texts.paragraphs().items()
        for number, shard in enumerate([*texts.shards(own), texts.late_paragraphs()])
    }
    segments = [
        (path.parent.name, stored[path.parent.name, path.stem][index], first, ids)
        for _, typed, index, first, ids in pieces + rest
        for path in [Path(typed)]
    ]
    return Stage(name, result["report"], wanted, delivered, segments)


def _text(weights: dict[str, float], **of_code: object) -> str:
    entries = {name: {"path": texts.pattern(name), "weight": w} for name, w in weights.items()}
    entries.get("code", {}).update(of_code)
    return json.dumps(entries, indent=2) + "\n"
